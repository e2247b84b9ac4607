"""Whole models in plain PyTorch or ONNX Runtime. models.lua is its twin, and runs first, so it has fetched or
written the files.
"""

import os
from functools import cache
from pathlib import Path
from time import perf_counter

import onnxruntime
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from small import read_bytes
from timing import best
from torch import nn

MODELS = Path(os.environ.get("HF_HOME") or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "moth"


@cache
def fashion_mnist(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read_bytes(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    return images, read_bytes(f"{part}-labels-idx1-ubyte.gz", 8).long()


def cnn_epoch() -> tuple[float, str]:
    torch.manual_seed(0)
    images, labels = fashion_mnist("train")
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    start = perf_counter()
    for rows in torch.randperm(len(labels)).split(64):
        F.cross_entropy(model(images.index_select(0, rows)), labels.index_select(0, rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds = perf_counter() - start

    images, labels = fashion_mnist("t10k")
    with torch.inference_mode():
        guesses = torch.cat([model(x).argmax(1) for x in images.split(100)])
    return seconds, f"{100 * (guesses == labels).float().mean():.1f}%"


@cache
def weights_of(repository: str) -> dict[str, torch.Tensor]:
    """Copies, so that they are aligned."""
    arrays = load_file(MODELS / repository / "model.safetensors")
    return {name.removeprefix("transformer."): torch.tensor(array) for name, array in arrays.items()}


@torch.inference_mode()
def gpt2() -> float:
    w, layers, heads, width = weights_of("distilbert/distilgpt2"), 6, 12, 768
    prompt, tokens = [7454, 2402, 257, 640, 11, 612, 373, 257, 1310, 44400, 508], 32

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(x, (width,), w[name + ".weight"], w[name + ".bias"])

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.addmm(w[name + ".bias"], x, w[name + ".weight"])

    def generate() -> None:
        memory = torch.empty(layers, 2, 1, heads, len(prompt) + tokens - 1, width // heads)
        ids, past = prompt, 0
        for _ in range(tokens):
            end = past + len(ids)
            x = F.embedding(torch.tensor(ids), w["wte.weight"]) + w["wpe.weight"][past:end]
            for i in range(layers):
                qkv = linear(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
                qkv = qkv.view(1, len(ids), 3, heads, -1).permute(2, 0, 3, 1, 4)
                memory[i, :, :, :, past:end] = qkv[1:]
                y = F.scaled_dot_product_attention(qkv[0], *memory[i, :, :, :, :end], is_causal=past == 0)
                x = x + linear(y.transpose(1, 2).reshape(-1, width), f"h.{i}.attn.c_proj")
                y = F.gelu(linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"), approximate="tanh")
                x = x + linear(y, f"h.{i}.mlp.c_proj")
            ids, past = [F.linear(norm(x[-1:], "ln_f"), w["wte.weight"]).argmax().item()], end
        assert ids == [314], ids

    return best(generate) / tokens


@torch.inference_mode()
def resnet18() -> float:
    w, image = weights_of("timm/resnet18.a1_in1k"), torch.randn(1, 3, 224, 224)

    def conv_norm(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        weight = w[conv + ".weight"]
        x = F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return F.batch_norm(x, *(w[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")))

    def block(x: torch.Tensor, name: str, stride: int) -> torch.Tensor:
        y = conv_norm(x, name + "conv1", name + "bn1", stride).relu_()
        y = conv_norm(y, name + "conv2", name + "bn2", 1)
        return y.add_(conv_norm(x, name + "downsample.0", name + "downsample.1", stride) if stride > 1 else x).relu_()

    def classify() -> torch.Tensor:
        x = F.max_pool2d(conv_norm(image, "conv1", "bn1", 2).relu_(), 3, 2, 1)
        for stage in range(1, 5):
            x = block(block(x, f"layer{stage}.0.", min(stage, 2)), f"layer{stage}.1.", 1)
        return F.linear(F.adaptive_avg_pool2d(x, 1).flatten(1), w["fc.weight"], w["fc.bias"])

    return best(classify, 2)


def images(batch: int, size: int) -> torch.Tensor:
    steps = torch.arange(1, batch * 3 * size * size + 1)
    return ((steps * steps % 1009).float() / 1009 - 0.5).view(batch, 3, size, size)


def infer(path: str, *inputs: torch.Tensor) -> tuple[float, float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(MODELS / path, options)
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs)}
    return best(lambda: session.run(None, feeds), 1.5), abs(session.run(None, feeds)[0]).mean()


def compiled_resnet18(batch: int, size: int) -> tuple[float, float]:
    return infer("resnet18.onnx", images(batch, size))


def onnx_mobilenet(batch: int, size: int) -> tuple[float, float]:
    return infer("mobilenet.onnx", images(batch, size))


def onnx_minilm(tokens: int) -> tuple[float, float]:
    ids = torch.arange(1, tokens + 1)[None] * 37 + 1000
    return infer("Xenova/all-MiniLM-L6-v2/onnx/model.onnx", ids, torch.ones_like(ids), torch.zeros_like(ids))
