"""Single ops on large arrays of float32, by the faster of PyTorch and NumPy. arrays.lua is its twin."""

import math
import operator
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from timing import best

SECONDS = 0.25
WEIGHT_BYTES = 128e6
NUMBERS = np.random.default_rng()


def faster(in_torch: Callable, in_numpy: Callable, *tensors: torch.Tensor) -> tuple[float, str]:
    arrays = [tensor.numpy() for tensor in tensors]
    return min((best(lambda: in_torch(*tensors), SECONDS), ""), (best(lambda: in_numpy(*arrays), SECONDS), "NumPy"))


def matrix(rows: int, columns: int) -> torch.Tensor:
    return torch.rand(rows, 1) * 4 - torch.rand(columns) * 4


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    return powers


def layer_norm(x: np.ndarray, row: np.ndarray) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * row + row


SQUARE = {
    "add": (lambda x, y, _: x + y,) * 2,
    "exp": (lambda x, *_: x.exp(), lambda x, *_: np.exp(x)),
    "tanh": (lambda x, *_: x.tanh(), lambda x, *_: np.tanh(x)),
    "sum": (lambda x, *_: x.sum(),) * 2,
    "sum_first": (lambda x, *_: x.sum(0),) * 2,
    "softmax": (lambda x, *_: x.softmax(-1), lambda x, *_: softmax(x)),
    "layer_norm": (lambda x, _, row: F.layer_norm(x, row.shape, row, row), lambda x, _, row: layer_norm(x, row)),
    "amax": (lambda x, *_: x.amax(1), lambda x, *_: x.max(1)),
    "argmax": (lambda x, *_: x.argmax(1),) * 2,
    "randn": (lambda x, *_: torch.randn_like(x), lambda x, *_: NUMBERS.standard_normal(x.shape, np.float32)),
    "transpose": (lambda x, *_: x.t().contiguous(), lambda x, *_: np.ascontiguousarray(x.T)),
}


def square(op: str, size: int) -> tuple[float, str]:
    return faster(*SQUARE[op], matrix(size, size), matrix(size, size), torch.rand(size))


def translate(points: int) -> tuple[float, str]:
    return faster(operator.add, operator.add, matrix(points, 3), torch.rand(3))


def matmul(m: int, k: int, n: int) -> tuple[float, str]:
    return faster(operator.matmul, operator.matmul, matrix(m, k), matrix(k, n))


def stacks(count: int, size: int) -> tuple[float, str]:
    return faster(operator.matmul, operator.matmul, torch.rand(count, size, size), torch.rand(count, size, size))


def weights(m: int, k: int, n: int, transposed: str = "") -> tuple[float, str]:
    def products(x, *layers) -> None:
        for weight in layers:
            x @ weight

    count = math.ceil(WEIGHT_BYTES / (4 * k * n))
    layers = [matrix(n, k).t() if transposed else matrix(k, n) for _ in range(count)]
    seconds, note = faster(products, products, matrix(m, k), *layers)
    return seconds / count, note
