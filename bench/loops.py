"""Simulation loops in Numba, and cdist in PyTorch. loops.lua is its twin, and jitted.py has those in JAX."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numba import njit
from numpy import float32
from timing import best

DT, SOFTENING = float32(0.01), float32(0.01)

exact = njit(error_model="numpy")
fast = njit(error_model="numpy", fastmath=True)


def scattered(shape: tuple[int, ...], rate: float) -> np.ndarray:
    """Elements from -1 to 1 that look random, in memory that is aligned as Moth's is."""
    values = torch.arange(1, math.prod(shape) + 1).double().square().mul(rate).sin().float()
    return values.view(shape).numpy()


def by_axis(points: np.ndarray) -> np.ndarray:
    return torch.from_numpy(points).T.contiguous().numpy()


def mean_square(values: object) -> float:
    return float(np.square(np.asarray(values, dtype=np.float64)).mean())


def timed(fn: Callable[[], object]) -> tuple[float, str]:
    note = f"{mean_square(fn()):.4g}"
    return best(fn), note


def bodies(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions, axis by axis, and the masses."""
    return by_axis(scattered((count, 3), 0.7)), (scattered((count,), 0.3) + 2) / float32(count)


@exact
def move(x: np.ndarray, v: np.ndarray, g: np.ndarray) -> None:
    for row in range(x.shape[0]):
        for i in range(x.shape[1]):
            speed = v[row, i] + (g[i] - float32(0.1) * v[row, i]) * DT
            place = x[row, i] + speed * DT
            x[row, i] = -place if place < 0 else place
            v[row, i] = float32(-0.8) * speed if place < 0 else speed


def particles(count: int) -> tuple[float, str]:
    """The particles are taken in rows of up to 800, with gravity repeated along a row."""
    width = math.gcd(count, 800)
    x, v = scattered((count // width, 3 * width), 0.7), scattered((count // width, 3 * width), 0.3)
    g = np.tile(np.array([0.5, -9.8, 0.25], float32), width)
    move(x, v, g)
    note = f"{mean_square(x) * mean_square(v):.4g}"
    return best(lambda: move(x, v, g)), note


@exact
def diffuse(u: np.ndarray, out: np.ndarray) -> np.ndarray:
    for i in range(1, u.shape[0] - 1):
        above, row, below, result = u[i - 1], u[i], u[i + 1], out[i]
        for j in range(u.shape[1] - 2):  # from 0, so that no index can be negative
            around = above[j + 1] + below[j + 1] + row[j] + row[j + 2]
            result[j + 1] = row[j + 1] + float32(0.2) * (around - float32(4) * row[j + 1])
    return out


def stencil(size: int) -> tuple[float, str]:
    u, out = scattered((size, size), 0.7), torch.zeros(size, size).numpy()
    return timed(lambda: diffuse(u, out))


@fast
def accelerate(x: np.ndarray, masses: np.ndarray, out: np.ndarray) -> np.ndarray:
    for i in range(len(masses)):
        ax = ay = az = float32(0)
        for j in range(len(masses)):
            dx, dy, dz = x[0, j] - x[0, i], x[1, j] - x[1, i], x[2, j] - x[2, i]
            inverse = float32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + SOFTENING)
            pull = masses[j] * inverse * inverse * inverse
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        out[0, i], out[1, i], out[2, i] = ax, ay, az
    return out


def gravity(count: int) -> tuple[float, str]:
    x, masses = bodies(count)
    out = np.empty_like(x)
    return timed(lambda: accelerate(x, masses, out))


@fast
def steer(x: np.ndarray, v: np.ndarray, out: np.ndarray) -> np.ndarray:
    for i in range(x.shape[1]):
        neighbours = to_x = to_y = along_x = along_y = close_x = close_y = float32(0)
        for j in range(x.shape[1]):
            dx, dy = x[0, j] - x[0, i], x[1, j] - x[1, i]
            squared = dx * dx + dy * dy
            near = float32(squared < float32(0.04))
            push = near / (squared + SOFTENING)
            neighbours += near
            to_x += near * dx
            to_y += near * dy
            along_x += near * v[0, j]
            along_y += near * v[1, j]
            close_x += push * dx
            close_y += push * dy
        out[0, i] = to_x / neighbours + 0.5 * (along_x / neighbours - v[0, i]) - 0.01 * close_x
        out[1, i] = to_y / neighbours + 0.5 * (along_y / neighbours - v[1, i]) - 0.01 * close_y
    return out


def boids(count: int) -> tuple[float, str]:
    x, v = by_axis(scattered((count, 2), 0.7)), by_axis(scattered((count, 2), 0.3))
    out = np.empty_like(x)
    return timed(lambda: steer(x, v, out))


def cdist(count: int) -> tuple[float, str]:
    a, b = torch.from_numpy(scattered((count, 3), 0.7)), torch.from_numpy(scattered((count, 3), 0.3))
    return timed(lambda: torch.cdist(a, b))
