"""Records what PyTorch's layers and optimizers give, for nn_spec.lua and optim_spec.lua.

usage: python spec/support/recorded/training.py
"""

import json
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

# The class, the input's shape, and the arguments. A last dict names any.
LAYERS = [
    ("Linear", [2, 3], [3, 2]),
    ("Linear", [2, 1, 3], [3, 2, False]),
    ("Conv1d", [1, 4, 7], [4, 2, 3, 2, 1, 2, 2]),
    ("Conv2d", [1, 2, 4, 3], [2, 2, [3, 2], [2, 1], [1, 0]]),
    ("Conv2d", [1, 2, 3, 3], [2, 2, 3, {"padding": "same", "groups": 2, "bias": False}]),
    ("Embedding", [2, 4], [3, 2, -2]),
    ("LayerNorm", [2, 2, 3], [[2, 3], 0.1]),
    ("LayerNorm", [2, 3], [3, {"bias": False}]),
    ("LayerNorm", [2, 3], [3, {"elementwise_affine": False}]),
    ("RMSNorm", [2, 3], [3]),
    ("RMSNorm", [2, 3], [3, 0.1, False]),
    ("BatchNorm1d", [3, 2], [2]),
    ("BatchNorm1d", [2, 2, 2], [2, 0.1, None, False]),
    ("BatchNorm2d", [2, 2, 1, 2], [2, {"momentum": 0.3}]),
    ("BatchNorm2d", [2, 2, 1, 2], [2, {"track_running_stats": False}]),
    *[(name, [6], []) for name in ["ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Softplus", "Sigmoid", "Tanh"]],
    ("ReLU", [6], [True]),
    ("LeakyReLU", [6], [0.2, True]),
    ("ELU", [6], [0.5, True]),
    ("SiLU", [6], [True]),
    ("GELU", [6], ["tanh"]),
    ("Softplus", [6], [2, 0.5]),
    ("Softmax", [2, 3], [-2]),
    ("LogSoftmax", [2, 3], [{"dim": -1}]),
    ("Dropout", [3], [1]),
    ("Flatten", [2, 2, 2], []),
    ("Flatten", [2, 2, 2], [-3, -2]),
    ("Identity", [2], [5, {"unused": 1}]),
    ("MaxPool2d", [1, 1, 4, 5], [2]),
    ("MaxPool2d", [1, 1, 4, 4], [2, 2, 1, 2, False, True]),
    ("AvgPool2d", [1, 1, 4, 4], [3, 2, 1, True, False]),
    ("AvgPool2d", [1, 1, 2, 4], [[2, 2], {"divisor_override": 3}]),
    ("AdaptiveAvgPool2d", [1, 1, 3, 5], [[2, 3]]),
    ("MSELoss", [2, 3], [{"reduction": "none"}]),
    ("CrossEntropyLoss", [4, 3], []),
    ("CrossEntropyLoss", [4, 3], [[1, 2, 3], {"reduction": "sum", "label_smoothing": 0.1}]),
    ("BCEWithLogitsLoss", [2, 3], [[1, 2, 3], {"pos_weight": [3, 1, 2]}]),
]

# The class, its options, those of the second parameter's group, and the clipping before each step.
OPTIMIZERS = [
    ("SGD", {}, {}, None),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2}, {"momentum": 0}, None),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.2}, {"lr": 0.01}, None),
    ("Adam", {}, {}, None),
    ("Adam", {"lr": 0.1, "betas": [0.8, 0.9], "eps": 0.01, "weight_decay": 0.5}, {"betas": [0.5, 0.6]}, None),
    ("AdamW", {}, {}, None),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5}, {"weight_decay": 0}, None),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_norm_", 2]),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_norm_", 100]),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_norm_", 2, {"norm_type": 1}]),
    ("SGD", {"lr": 0.1}, {}, ["clip_grad_value_", 1.5]),
]


def call(function, arguments):
    named = arguments[-1] if arguments and isinstance(arguments[-1], dict) else {}
    listed = arguments[:-1] if named else arguments
    if function.__name__.endswith("Loss"):
        listed = [torch.tensor(each).double() for each in listed]
        named = {name: torch.tensor(each).double() if isinstance(each, list) else each for name, each in named.items()}
    return function(*listed, **named)


def listed(t):
    """Indices count from 1 in Moth, but a count of batches is a count."""
    return (t + 1 if t.dtype == torch.int64 and t.ndim else t).tolist()


def record_layer(name, shape, arguments):
    module = call(getattr(nn, name), arguments)
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter).round(decimals=2)
    inputs = [torch.randint(3, shape) if name == "Embedding" else torch.randn(shape).round(decimals=2).requires_grad_()]
    if name.endswith("Loss"):
        of_classes = name == "CrossEntropyLoss"
        inputs.append(torch.randint(3, shape[:1]) if of_classes else torch.rand(shape).round(decimals=2))

    def state():
        return {key: listed(t) for key, t in module.state_dict().items()}

    case = {"class": name, "arguments": [False if each is None else each for each in arguments]}
    case.update(inputs=[listed(t) for t in inputs], before=state())
    for scale in (2, 1):
        y = module(inputs[0] * (1 if name == "Embedding" else scale), *inputs[1:])
    y.sin().sum().backward()
    leaves = [t for t in [inputs[0], *module.parameters()] if t.requires_grad]
    case.update(training=listed(y), gradients=[listed(t.grad) for t in leaves], after=state())
    return case | {"evaluating": listed(module.eval()(inputs[0].clone(), *inputs[1:]))}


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


write("layers.jsonl", [record_layer(*row) for row in LAYERS])
write("optimizers.jsonl", [record_optimizer(*row) for row in OPTIMIZERS])
