"""Work on a GPU, with float32 computed in full, as Moth does. gpu.lua is its twin."""

import math
import os
from collections.abc import Callable
from time import perf_counter

import torch
import torch.nn.functional as F
from timing import best as best_of
from torch import nn

SECONDS, DEVICE = 0.3, os.environ.get("MOTH_DEVICE", "cuda")
synchronize = getattr(torch, DEVICE).synchronize

torch.backends.cudnn.allow_tf32 = False  # for products that is the default


def best(calls: int, fn: Callable, *tensors: torch.Tensor) -> float:
    def batch() -> None:
        for _ in range(calls):
            fn(*tensors)
        synchronize()

    batch()
    return best_of(batch, SECONDS) / calls


def launch() -> tuple[float, float]:
    x = torch.ones(4, device=DEVICE)

    def adds() -> None:
        for _ in range(20):
            x + x

    return best(20, adds) / 20, (x + x).sum().item()


def noise(dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    places = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=DEVICE)
    return (places.sin() * 43758.5453 % 1 - 0.4).to(getattr(torch, dtype)).view(shape)


SQUARE = {
    "add": lambda x, y: x + y,
    "add_row": lambda x, y: x + y[0],
    "exp": lambda x, _: x.exp(),
    "gelu": lambda x, _: F.gelu(x),
    "sum": lambda x, _: x.sum(),
    "sum_first": lambda x, _: x.sum(0),
    "sum_last": lambda x, _: x.sum(1),
    "argmax": lambda x, _: x.argmax(1),
    "softmax": lambda x, _: x.softmax(-1),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[1]),
    "transpose": lambda x, _: x.t().contiguous(),
    "sort": lambda x, _: x.sort()[0],
    "matmul": lambda x, y: x @ y,
    "linear": lambda x, y: F.linear(x, y, y[0]),
    "chain": torch.compile(lambda x, y: (x * y + 1).relu() * x - y),
    "dots": torch.compile(lambda x, y: (x * y).sum(1)),
    "conv2d": lambda x, y: F.conv2d(x, y, padding=1),
    "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y, is_causal=True),
}


def square(op: str, dtype: str, size: int) -> tuple[float, float]:
    shapes = {
        "conv2d": [(32, 64, size, size), (64, 64, 3, 3)],
        "attention": [(8, 12, size, 64)] * 2,
    }.get(op, [(size, size)] * 2)
    x, y = (noise(dtype, shape) for shape in shapes)
    result = SQUARE[op](x, y).float() + (op == "argmax")  # Moth counts from 1
    return best(20, SQUARE[op], x, y), result.abs().mean().item()


def epoch(how: str = "plain") -> tuple[float, float]:
    """With "graph", the second epoch replays a CUDA graph of the step."""
    images = noise("float32", (60000, 784))
    labels, order = images[:, :10].argmax(1), torch.arange(60000, device=DEVICE) * 7919 % 60000
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)).to(DEVICE)
    for each in model.parameters():
        each.data.copy_((noise("float32", each.shape) - 0.1) / 16)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True, capturable=how == "graph")

    def learn(rows: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(model(images.index_select(0, rows)), labels.index_select(0, rows))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    early = [learn(rows) for rows in order.split(64)][16].item()
    graph, fixed = None, order[:64].clone()
    if how == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            learn(fixed)
    synchronize()
    start = perf_counter()
    for rows in order.split(64):
        if graph and len(rows) == 64:
            fixed.copy_(rows)
            graph.replay()
        else:
            learn(rows)
    synchronize()
    return perf_counter() - start, early
