"""Work whose time goes to dispatch rather than arithmetic. small.lua is its twin."""

import gzip
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from timing import best

DATA = Path("/usr/share/datasets/fashion-mnist")
FRAME = 20

a, b, m = torch.rand(4), torch.rand(4), torch.rand(4, 4)


def plain(ops: str, p: torch.Tensor = a, q: torch.Tensor = b) -> float:
    def add() -> None:
        for _ in range(FRAME):
            p + q

    def mix() -> None:
        for _ in range(FRAME // 10):
            x = (p * 0.5 + b).tanh()
            y = (x - q).relu() / b
            (x * y).sum(), m.matmul(-y)

    return best(add if ops == "add" else mix) / FRAME


class ForwardingMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def modes(count: int, ops: str) -> float:
    if count == 0:
        return plain(ops)
    with ForwardingMode():
        return modes(count - 1, ops)


class Forwarding(torch.Tensor):
    """Unwraps with a list comprehension, which takes a fraction of the time of the usual tree_map."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner: torch.Tensor):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*[x.inner if isinstance(x, cls) else x for x in args], **(kwargs or {})))


def wrapper(ops: str) -> float:
    return plain(ops, Forwarding(a), Forwarding(b))


def call_sites() -> float:
    lines = (Path(__file__).parent / "call_sites.txt").read_text().splitlines()
    calls = [line.split(" | ")[1] for line in lines if not line.startswith("#")]
    names = dict(torch=torch, F=F, a=a, b=b, m=m, i=torch.randperm(4), k=a > b, w=a.clone())
    exec("def program():\n" + "".join(f"    {calls[site % len(calls)]}\n" for site in range(400)), names)
    return best(names["program"]) / 400


def network() -> float:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
    x = torch.rand(1, 64)
    with torch.inference_mode():
        return best(lambda: model(x))


def read_bytes(name: str, header: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(gzip.decompress((DATA / name).read_bytes())), dtype=torch.uint8)[header:]


def epoch() -> float:
    images = read_bytes("train-images-idx3-ubyte.gz", 16).view(-1, 784) / 255
    labels = read_bytes("train-labels-idx1-ubyte.gz", 8).long()
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    order = torch.randperm(len(labels))
    start = time.perf_counter()
    for first in range(0, len(labels), 64):
        rows = order[first : first + 64]
        F.cross_entropy(model(images.index_select(0, rows)), labels.index_select(0, rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start
