"""Solvers, factorisations and Fourier transforms, in float32. linalg.lua is its twin."""

import math

import torch
from timing import best


def noise(*shape: int) -> torch.Tensor:
    angles = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64)
    return (angles.sin() * 1e4 % 1 - 0.5).float().view(shape)


def positive_definite(count: int, n: int) -> torch.Tensor:
    x = noise(count, n, n)
    return x @ x.mT + torch.eye(n)


def solve(count: int, n: int, width: int) -> tuple[float, float]:
    a, b = noise(count, n, n), noise(count, n, width)
    return best(lambda: torch.linalg.solve(a, b), 0.4), (a @ torch.linalg.solve(a, b)).norm().item()


def unary(name: str, count: int, n: int) -> tuple[float, float]:
    op, a = getattr(torch.linalg, name), positive_definite(count, n)
    result = op(a)
    return best(lambda: op(a), 0.4), (result[0] if isinstance(result, tuple) else result).norm().item()


def fourier(name: str, rows: int, n: int) -> tuple[float, float]:
    op, x = getattr(torch.fft, name), noise(rows, n)
    return best(lambda: op(x), 0.4), torch.view_as_real(op(x)).abs().sum().item()
