"""Products of a sparse matrix and a strided one. sparse.lua is its twin."""

import warnings

import torch
from timing import best

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def scattered(size: int, count: int) -> torch.Tensor:
    indices = torch.randint(size, (2, count))
    return torch.sparse_coo_tensor(indices, torch.randn(count), (size, size), check_invariants=True)


def matmul(size: int, count: int, width: int, order: str = "sorted") -> float:
    a, b = scattered(size, count), torch.randn(size, width)
    a = a if order == "unsorted" else a.coalesce()
    a = a.to_sparse_csr() if order == "csr" else a
    return best(lambda: a @ b, 0.4)


def gradient(size: int, count: int, width: int) -> float:
    a, b = scattered(size, count).coalesce(), torch.randn(size, width, requires_grad=True)
    grad = torch.randn(size, width)

    def step() -> None:
        (a @ b).backward(grad)
        b.grad = None

    return best(step, 0.4)
