"""Records what transformers, timm and Pillow give, for the specs beside it.

usage: python spec/system/models/record.py    (needs torch, transformers, timm and scikit-image)

The photograph is "Chelsea the cat" by Stefan van der Walt (CC0), from scikit-image.
"""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def record_resnet():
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


record_gpt2()
record_resnet()
record_images()
