"""Records what PyTorch's optimizers give, for optim_spec.lua.

usage: python spec/support/recorded/training.py
"""

import json
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

# The class, its options, those of the second parameter's group, and the clipping before each step.
OPTIMIZERS = [
    ("SGD", {}, {}, None),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2}, {"momentum": 0}, None),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.2}, {"lr": 0.01}, None),
    ("Adam", {}, {}, None),
    ("Adam", {"lr": 0.1, "betas": [0.8, 0.9], "eps": 0.01, "weight_decay": 0.5}, {"betas": [0.5, 0.6]}, None),
    ("AdamW", {}, {}, None),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5}, {"weight_decay": 0}, None),
    ("RMSprop", {}, {}, None),
    ("RMSprop", {"lr": 0.1, "alpha": 0.8, "eps": 0.01, "weight_decay": 0.2, "momentum": 0.5}, {"centered": True}, None),
    ("RMSprop", {"centered": True}, {"momentum": 0.9}, None),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_norm_", 2]),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_norm_", 100]),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_norm_", 2, {"norm_type": 1}]),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_value_", 1.5]),
]


def call(function, arguments):
    named = arguments[-1] if arguments and isinstance(arguments[-1], dict) else {}
    listed = arguments[:-1] if named else arguments
    return function(*listed, **named)


def record_optimizer(name, options, second, clip):
    a, b = torch.tensor([1.0, -2.0], requires_grad=True), torch.tensor([0.5], requires_grad=True)
    optimizer, norms = getattr(torch.optim, name)([{"params": [a]}, {"params": [b], **second}], **options), []
    for _ in range(5):
        optimizer.zero_grad()
        ((a * b).square().sum() + a.sin().sum()).backward()
        norm = call(getattr(nn.utils, clip[0]), [[a, b], *clip[1:]]) if clip else None
        norms += [] if norm is None else [norm.item()]
        optimizer.step()
    case = {"class": name, "options": options, "second": second, "clip": clip}
    return case | {"norms": norms, "result": [a.tolist(), b.tolist()]}


def write(name, cases):
    (HERE / name).write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))


write("optimizers.jsonl", [record_optimizer(*row) for row in OPTIMIZERS])
