"""SmolLM2-135M on llama.cpp. chat.lua is its twin, and runs first, so it has downloaded the weights.

Each piece of work gets a process of its own, so that llama.cpp does not share PyTorch's OpenMP.
"""

import json
import os
import subprocess
import sys
from ctypes import byref
from pathlib import Path
from time import perf_counter

import numpy as np
from timing import best

MODELS = Path(os.environ.get("HF_HOME") or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "moth"
SOURCE = MODELS / "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(sys.prefix).parent / "llama"  # has the packages, and keeps the GGUF files
THREADS = int(os.environ.get("OMP_NUM_THREADS", "1"))


def write_gguf(path: Path) -> None:
    """Converts the weights to GGUF, in bfloat16."""
    import gguf
    import ml_dtypes
    from safetensors.numpy import load_file

    config, tokenizer = (json.loads((SOURCE / name).read_text()) for name in ("config.json", "tokenizer.json"))
    heads, vocabulary = config["num_attention_heads"], tokenizer["model"]["vocab"]
    width = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(tokenizer["model"]["merges"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, t in load_file(SOURCE / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, rather than the halves of a head
            t = t.reshape(-1, 2, width // 2, t.shape[1]).swapaxes(1, 2).reshape(t.shape)
        name = names.get_name(name, try_suffixes=[".weight"])
        if t.ndim == 1:
            writer.add_tensor(name, t.astype(np.float32))
        else:
            writer.add_tensor(name, t.astype(ml_dtypes.bfloat16).view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(bits: int) -> bytes:
    """The model in bfloat16, Q8_0 or Q4_0. It is made on first use, by llama.cpp's quantiser with its defaults."""
    path, part = FOLDER / f"smollm2-{bits}.gguf", FOLDER / f"{bits}.part"
    if not path.exists():
        if bits == 16:
            write_gguf(part)
        else:
            options = llama.llama_model_quantize_default_params()
            options.ftype = {8: llama.LLAMA_FTYPE_MOSTLY_Q8_0, 4: llama.LLAMA_FTYPE_MOSTLY_Q4_0}[bits]
            assert llama.llama_model_quantize(gguf_file(16), bytes(part), byref(options)) == 0
        part.rename(path)
    return bytes(path)


class Model:
    def __init__(self, bits: int, flash_attention: bool = False):
        self.model = llama.llama_model_load_from_file(gguf_file(bits), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 2048, THREADS, THREADS
        options.flash_attn_type = int(flash_attention)
        self.context = llama.llama_init_from_model(self.model, options)
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        self.size, self.batch = llama.llama_vocab_n_tokens(self.vocabulary), llama.llama_batch_init(2048, 0, 1)

    def encode(self, text: bytes) -> list[int]:
        ids = (llama.llama_token * len(text))()
        return ids[: llama.llama_tokenize(self.vocabulary, text, len(text), ids, len(text), False, False)]

    def counting(self) -> list[int]:
        return self.encode(", ".join(map(str, range(1, 401))).encode())

    def read(self, ids: list[int], past: int, outputs: int = 1) -> np.ndarray:
        """Reads `ids` after the first `past` tokens of the cache, and gives the logits after each of the last few."""
        batch = self.batch
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), 0, past, -1)
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, past + i, i >= len(ids) - outputs
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        assert llama.llama_decode(self.context, batch) == 0
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (outputs, self.size))


def time_decode(model: Model, past: int) -> float:
    ids, times = model.counting(), []
    assert model.read(ids[:past], 0).argmax() == ids[past], "the model miscounts"
    for _ in range(3):
        start = perf_counter()
        for i in range(past, past + 64):
            assert model.read([ids[i]], i).argmax() == ids[i + 1], "the model miscounts"
        times.append(perf_counter() - start)
    return min(times) / 64


def time_prompt(model: Model, length: int) -> float:
    ids = model.counting()

    def read() -> None:
        assert model.read(ids[:length], 0).argmax() == ids[length], "the model miscounts"

    return best(read)


def measure_perplexity(model: Model) -> str:
    ids = model.encode(Path(__file__).with_suffix(".txt").read_bytes())
    count, loss, start = len(ids) - 1, 0.0, perf_counter()
    for past in range(0, count, 128):
        wanted = ids[past + 1 : past + 129]
        logits = model.read(ids[past : past + len(wanted)], past, len(wanted))
        logits -= logits.max(1, keepdims=True)
        loss += float((np.log(np.exp(logits).sum(1)) - logits[range(len(wanted)), wanted]).sum())
    return f"{perf_counter() - start} perplexity {np.exp(loss / count):.3f}"


def apart(function: str):
    def run(*arguments: int) -> tuple[str, str]:
        command = [sys.executable, "-B", __file__, function, *map(str, arguments)]
        seconds, _, note = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.partition(" ")
        return seconds.strip(), note.strip()

    return run


decode, prompt, perplexity = apart("decode"), apart("prompt"), apart("perplexity")

if __name__ == "__main__":
    sys.path.insert(0, str(FOLDER / "packages"))
    import llama_cpp as llama

    silence = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(silence, None)
    llama.llama_backend_init()
    function, bits, *lengths = sys.argv[1], *map(int, sys.argv[2:])
    if function == "perplexity":
        print(measure_perplexity(Model(bits)))
    else:  # the peer gets the faster of its two kinds of attention
        timer = {"decode": time_decode, "prompt": time_prompt}[function]
        print(min(timer(Model(bits, flash_attention), *lengths) for flash_attention in (False, True)))
