"""Work under vmap and grad. transforms.lua is its twin."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

from timing import best

FRAME = 20
a, b, weight = torch.rand(8, 4), torch.rand(8, 4), torch.rand(4, 4)

OPS = {
    "add": lambda x, y: x + y,
    "broadcast": lambda x, y: x * weight,
    "sum": lambda x, y: x.sum(),
    "matmul": lambda x, y: x.matmul(weight),
    "view": lambda x, y: x.view(2, 2),
}


def op(name: str) -> float:
    chosen, seconds = OPS[name], []

    def timed(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        def frame() -> None:
            for _ in range(FRAME):
                chosen(x, y)

        seconds.append(best(frame) / FRAME)
        return x

    vmap(timed)(a, b)
    return seconds[0]


def call() -> float:
    dot = vmap(lambda x, y: (x * y).sum())
    return best(lambda: dot(a, b))


def per_example() -> float:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    parameters, images, labels = model.state_dict(), torch.rand(64, 784), torch.randint(10, (64,))

    def loss(own: dict[str, torch.Tensor], image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(functional_call(model, own, image), label)

    gradients = vmap(grad(loss), (None, 0, 0))
    return best(lambda: gradients(parameters, images, labels))
