"""Records what transformers, timm and Pillow give, for the specs beside it.

usage: python spec/system/models/record.py [gpt2|chat|resnet|images]...    (needs torch, transformers, timm and scikit-image)

The photograph is "Chelsea the cat" by Stefan van der Walt (CC0), from scikit-image.
"""

import json
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

OUT = Path(__file__).parent / "recorded"
torch.set_grad_enabled(False)

PROMPT = "Once upon a time, there was a little moth who"
TEXTS = [
    "",
    PROMPT,
    "I'm sure they'll say it's Bob's; we'd've DON'T 'twas ''s you’re",
    "  two   three    four \t tab\n\n\nlines \r\n end   ",
    " ",
    "naïve café Ångström e\u0301 Straße привет, 世界！ こんにちは 한국어 مرحبا नमस्ते",
    "🦋🦋 👩‍👩‍👧 𝔘𝔫𝔦 ½ ² Ⅷ ٣٤٥ 12345678901 3.14e-10 x2y",
    "a\u00a0\u00a0b\u2003 c\u3000\u3000d\u0085\u0085e\u180e\u180e f\u200b g\x1c\x1c h\x0b\x0c\u2028\u2029i\ufeff",
    "nul\x00\x01\x7f\u00ad ==========---___ $%^&*() aaaaaaaaaaaaaaaaaaa",
    "one  <|endoftext|><|endoftext|> two <|endoftext <|endoftext|>",
]


def record_gpt2():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = torch.tensor([tokenizer.encode(PROMPT)])
    ids = model.generate(prompt, do_sample=False, max_new_tokens=50)
    greedy = ids[0, prompt.shape[1] :].tolist()
    long = torch.arange(1024) * 7919 % 50257
    logits = {
        "prompt": model(prompt).logits[0, -1, ::10],
        "continued": model(ids).logits[0, -1, ::10],
        "long": model(long[None]).logits[0, -1, ::10],
    }
    save_file({name: t.contiguous() for name, t in logits.items()}, OUT / "gpt2.safetensors")
    texts = [{"text": text, "ids": tokenizer.encode(text)} for text in TEXTS]
    facts = {"prompt": PROMPT, "greedy": greedy, "continuation": tokenizer.decode(greedy), "texts": texts}
    (OUT / "gpt2.json").write_text(json.dumps(facts) + "\n")


CHAT_TEXTS = TEXTS + [
    "In 1999, 12 moths  34\n56 flew ٣٤ ²½ 7th a1b22  8",
    "<|im_start|>user\nHi <|im_end|>\n<|im_start|<|im_end|><|im_end|> <think>x<thinking>",
    "\x04a\x06b \U00040000",
]
TURNS = ["\nWhat is 12 + 30?", "And in Japanese, 世界?"]


def tokens_of(path):
    """The ids of each text, and again where special tokens are ordinary text."""
    tokenizer, literal = Tokenizer.from_file(str(path)), Tokenizer.from_file(str(path))
    literal.encode_special_tokens = True
    return [{"text": t, "ids": tokenizer.encode(t).ids, "literal": literal.encode(t).ids} for t in CHAT_TEXTS]


def small_tokenizer(real, template):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = real.pre_tokenizer, decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer.train_from_iterator(CHAT_TEXTS[:-1] + TURNS + [template], trainers.BpeTrainer(vocab_size=254, special_tokens=special))
    tokenizer.add_tokens(["<think", "<think>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


def record_chat():
    """Two small Llamas with random weights, saved as a user would, and the tokens of SmolLM2."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    real = hf_hub_download(name, "tokenizer.json")
    tokenizer = small_tokenizer(Tokenizer.from_file(real), AutoTokenizer.from_pretrained(name).chat_template)
    tokenizer.save_pretrained(OUT / "llama")
    facts = {"real": tokens_of(real), "small": tokens_of(OUT / "llama/tokenizer.json"), "turns": []}
    sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4)
    variants = {
        "llama": dict(num_key_value_heads=2, tie_word_embeddings=True, rope_theta=500.0, rms_norm_eps=0.01),
        "biased_llama": dict(head_dim=6, attention_bias=True, mlp_bias=True, eos_token_id=[0, 2]),
    }
    logits = {}
    for folder, settings in reversed(variants.items()):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**sizes, **settings, max_position_embeddings=400))
        for parameter in model.parameters():
            parameter.normal_(parameter.ndim == 1 and 0.5, 0.3)
        model.bfloat16().save_pretrained(OUT / folder)
        (OUT / folder / "generation_config.json").unlink()
        model = AutoModelForCausalLM.from_pretrained(OUT / folder, dtype=torch.float32)
        logits[folder] = model(torch.arange(150)[None] * 37 % 256).logits[0, :, ::32].contiguous()
    save_file(logits, OUT / "chat.safetensors")

    # A reply goes back into the conversation as the tokens that were chosen.
    ids = []
    for turn in TURNS:
        messages = [{"role": "user", "content": turn}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt = ids + tokenizer.encode(text[text.index("<|im_end|>") :] if ids else text)
        ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0].tolist()
        facts["turns"].append({"message": turn, "ids": ids, "reply": tokenizer.decode(ids[len(prompt) :])})
    (OUT / "chat.json").write_text(json.dumps(facts) + "\n")


def record_resnet():
    import skimage.data
    import timm
    from PIL import Image

    cat = Image.fromarray(skimage.data.chelsea())
    cat.save(OUT / "cat.jpg", quality=70)
    cat.crop((170, 20, 330, 299)).resize((45, 78)).save(OUT / "tall.png")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tensors = {}
    for name in ["cat.jpg", "tall.png"]:
        x = transform(Image.open(OUT / name).convert("RGB"))[None]
        tensors[name], tensors[name + " row sums"] = model(x), x.double().sum(-1).float()
    save_file(tensors, OUT / "resnet.safetensors")


def write_deep_png(path, pixels, colour_type):
    """Pillow cannot write 16 bits in colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def record_images():
    from PIL import Image

    folder = OUT / "images"
    folder.mkdir(exist_ok=True)
    deep = np.random.default_rng(0).integers(0, 65536, (5, 7, 4), dtype=np.uint16)
    rgba = Image.fromarray((deep >> 8).astype(np.uint8))
    for mode in ["1", "L", "LA", "P", "RGB", "RGBA"]:
        rgba.convert(mode).save(folder / f"{mode}.png")
    for mode in ["L", "RGB", "CMYK"]:
        Image.frombytes("CMYK", rgba.size, rgba.tobytes()).convert(mode).save(folder / f"{mode}.jpg")
    rgba.convert("RGB").save(folder / "progressive.jpg", progressive=True)
    write_deep_png(folder / "RGBA16.png", deep, 6)
    write_deep_png(folder / "L16.png", deep[..., 0], 0)
    pixels = {path.name: np.array(Image.open(path).convert("RGB")) for path in folder.iterdir()}
    # Pillow clips 16 bits of grey at 255, which turns nearly every image white.
    pixels["L16.png"] = (deep[..., :1] >> 8).astype(np.uint8).repeat(3, -1)
    save_file({name: torch.from_numpy(each) for name, each in pixels.items()}, OUT / "images.safetensors")


for part in sys.argv[1:] or ["gpt2", "chat", "resnet", "images"]:
    globals()["record_" + part]()
