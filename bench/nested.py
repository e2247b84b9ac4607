"""Ops on a jagged nested tensor of 1,000 rows, of 1 to 64 elements each. nested.lua is its twin."""

import torch
import torch.nn.functional as F

from timing import best

SECONDS, ROWS, LONGEST, FEATURES, HEADS = 0.4, 1000, 64, 64, 4

weight, bias = torch.rand(FEATURES, FEATURES), torch.rand(FEATURES)


def batch() -> torch.Tensor:
    rows = [torch.rand(1 + row * 37 % LONGEST, FEATURES) for row in range(1, ROWS + 1)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def attention(x: torch.Tensor) -> torch.Tensor:
    heads = x.unflatten(-1, (HEADS, FEATURES // HEADS)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads)


OPS = {
    "linear": lambda x: F.linear(x, weight, bias),
    "gelu": F.gelu,
    "layer_norm": lambda x: F.layer_norm(x, (FEATURES,), bias, bias),
    "mean": lambda x: x.mean(1),
    "softmax": lambda x: x.softmax(1),
    "to_padded": lambda x: x.to_padded_tensor(0.0),
    "attention": attention,
}


def ragged(op: str) -> float:
    x = batch()
    return best(lambda: OPS[op](x), SECONDS)


def linear() -> tuple[float, str]:
    x = batch()
    values = x.values()
    turns = [[best(lambda: OPS["linear"](each), SECONDS) for each in (x, values)] for _ in range(2)]
    nested, dense = (min(times) for times in zip(*turns))
    return nested, f"{nested / dense:.2f} times dense"
