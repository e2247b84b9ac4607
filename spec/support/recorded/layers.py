"""Records what PyTorch's layers give, for nn_spec.lua.

usage: python spec/support/recorded/layers.py
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

torch.set_default_dtype(torch.float64)
torch.backends.mha.set_fastpath_enabled(False)  # which gives zeros at padded positions


@dataclass
class Layer:
    """A layer as another's argument."""

    name: str
    arguments: list


def real(*shape):
    return torch.randn(shape).round(decimals=2).requires_grad_()


def unit(*shape):
    return (torch.rand(shape) * 0.9 + 0.05).round(decimals=2)


def index(*shape):
    return torch.randint(3, shape)


def hiding(*shape):
    """A mask that leaves each query its first key."""
    return (torch.rand(shape) < 0.5) & (torch.arange(shape[-1]) > 0)


def later(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).triu(1)


torch.manual_seed(0)
X, MEMORY = real(3, 2, 4), real(2, 2, 4)
ACTIVATIONS = "ReLU LeakyReLU ELU SiLU CELU SELU ReLU6 Hardtanh Hardsigmoid Hardswish Mish".split()

# The class, its arguments, and those of its call. A last dict names any.
LAYERS = [
    ("Linear", [3, 2], [real(2, 3)]),
    ("Linear", [3, 2, False], [real(2, 1, 3)]),
    ("Conv1d", [4, 2, 3, 2, 1, 2, 2], [real(1, 4, 7)]),
    ("Conv2d", [2, 2, [3, 2], [2, 1], [1, 0]], [real(1, 2, 4, 3)]),
    ("Conv2d", [2, 2, 3, {"padding": "same", "groups": 2, "bias": False}], [real(1, 2, 3, 3)]),
    ("Conv1d", [1, 1, 4, {"padding": "same", "padding_mode": "circular"}], [real(1, 4)]),
    ("Conv2d", [1, 1, 2, 2, [1, 0], 1, 1, True, "reflect"], [real(1, 1, 3, 2)]),
    ("Conv3d", [2, 2, [2, 1, 2], [2, 1, 1], [1, 0, 0], 1, 2], [real(1, 2, 3, 1, 2)]),
    ("ConvTranspose1d", [2, 4, 2, 3, 1, 2, 2, True, 2], [real(1, 2, 2)]),
    ("ConvTranspose2d", [2, 1, [3, 2], 2, [1, 0], {"bias": False}], [real(2, 2, 2), {"output_size": [4, 4]}]),
    ("Embedding", [3, 2, -2], [index(2, 4)]),
    ("LayerNorm", [[2, 3], 0.1], [real(2, 2, 3)]),
    ("LayerNorm", [3, {"bias": False}], [real(2, 3)]),
    ("LayerNorm", [3, {"elementwise_affine": False}], [real(2, 3)]),
    ("RMSNorm", [3], [real(2, 3)]),
    ("RMSNorm", [3, 0.1, False], [real(2, 3)]),
    ("BatchNorm1d", [2], [real(3, 2)]),
    ("BatchNorm1d", [2, 0.1, None, False], [real(2, 2, 2)]),
    ("BatchNorm2d", [2, {"momentum": 0.3}], [real(2, 2, 1, 2)]),
    ("BatchNorm2d", [2, {"track_running_stats": False}], [real(2, 2, 1, 2)]),
    ("GroupNorm", [2, 4], [real(2, 4, 2)]),
    ("GroupNorm", [1, 3, 0.1, False], [real(2, 3)]),
    ("InstanceNorm2d", [2], [real(2, 1, 3)]),
    ("InstanceNorm2d", [2, 0.1, 0.3, True, True], [real(2, 2, 1, 3)]),
    *[(name, [], [real(6) * 3]) for name in [*ACTIVATIONS, *"GELU Softplus Sigmoid Tanh LogSigmoid Softsign".split()]],
    *[(name, [{"inplace": True}], [real(4) * 3]) for name in ACTIVATIONS],
    ("LeakyReLU", [0.2], [real(6)]),
    ("ELU", [0.5], [real(6)]),
    ("CELU", [0.5], [real(6)]),
    ("Hardtanh", [-0.255, 0.505], [real(6)]),
    ("GELU", ["tanh"], [real(6)]),
    ("Softplus", [2, 0.5], [real(6)]),
    ("PReLU", [2], [real(2, 2, 2)]),
    ("GLU", [-2], [real(2, 3)]),
    ("Softmax", [-2], [real(2, 3)]),
    ("LogSoftmax", [{"dim": -1}], [real(2, 3)]),
    ("Dropout", [1], [real(3)]),
    ("Flatten", [], [real(2, 2, 2)]),
    ("Flatten", [-3, -2], [real(2, 2, 2)]),
    ("Identity", [5, {"unused": 1}], [real(2)]),
    ("MaxPool1d", [2, 2, 1, 2, False, True], [real(1, 1, 6)]),
    ("MaxPool2d", [2], [real(1, 1, 4, 5)]),
    ("MaxPool2d", [2, 2, 1, 2, False, True], [real(1, 1, 4, 4)]),
    ("AvgPool1d", [3, 2, 1, True, False], [real(1, 6)]),
    ("AvgPool2d", [3, 2, 1, True, False], [real(1, 1, 4, 4)]),
    ("AvgPool2d", [[2, 2], {"divisor_override": 3}], [real(1, 1, 2, 4)]),
    ("AdaptiveAvgPool2d", [[2, 3]], [real(1, 1, 3, 5)]),
    ("Upsample", [{"scale_factor": 2}], [real(1, 1, 3)]),
    ("Upsample", [[3, 3], {"mode": "bilinear", "align_corners": True}], [real(1, 1, 2, 2)]),
    ("Upsample", [{"scale_factor": 1.5, "mode": "linear", "recompute_scale_factor": True}], [real(1, 1, 3)]),
    ("PixelShuffle", [2], [real(4, 1, 2)]),
    ("PixelUnshuffle", [2], [real(1, 2, 4)]),
    ("MSELoss", [{"reduction": "none"}], [real(2, 3), unit(2, 3)]),
    ("L1Loss", [{"reduction": "sum"}], [real(2, 3), unit(2, 3)]),
    ("SmoothL1Loss", [{"beta": 0.5}], [real(2, 3), unit(2, 3)]),
    ("HuberLoss", ["sum", 0.5], [real(2, 3), unit(2, 3)]),
    ("KLDivLoss", [{"reduction": "batchmean", "log_target": True}], [real(2, 3), unit(2, 3)]),
    ("NLLLoss", [unit(3)], [real(4, 3), index(4)]),
    ("CrossEntropyLoss", [], [real(4, 3), index(4)]),
    ("CrossEntropyLoss", [unit(3), {"reduction": "sum", "label_smoothing": 0.1}], [real(4, 3), index(4)]),
    ("BCELoss", [unit(3)], [unit(2, 3).requires_grad_(), unit(2, 3)]),
    ("BCEWithLogitsLoss", [unit(3), {"pos_weight": unit(3)}], [real(2, 3), unit(2, 3)]),
    ("MultiheadAttention", [4, 2], [X, X, X, hiding(2, 3), True, hiding(3, 3)]),
    ("MultiheadAttention", [4, 2, 0, False], [X, MEMORY, MEMORY, unit(2, 2), False, unit(4, 3, 2)]),
    (
        "MultiheadAttention",
        [2, 2, {"kdim": 1, "vdim": 3, "batch_first": True, "add_bias_kv": True, "add_zero_attn": True}],
        [real(2, 1, 2), real(2, 3, 1), real(2, 3, 3), hiding(2, 3), {"average_attn_weights": False}],
    ),
    ("MultiheadAttention", [2, 2], [real(2, 2), real(3, 2), real(3, 2), hiding(3), {"attn_mask": hiding(2, 2, 3)}]),
    ("TransformerEncoderLayer", [4, 2, 2, 0, Layer("PReLU", [])], [X, later(3, 3), hiding(2, 3), True]),
    ("TransformerDecoderLayer", [4, 2, 2, 0], [X, MEMORY, later(3, 3), hiding(3, 2), hiding(2, 3), hiding(2, 2)]),
    (
        "TransformerEncoder",
        [Layer("TransformerEncoderLayer", [3, 1, 2, 0, "gelu", 0.1, True, True, False]), 2, Layer("LayerNorm", [3])],
        [real(2, 3, 3), {"mask": unit(3, 3), "src_key_padding_mask": unit(2, 3)}],
    ),
    (
        "TransformerDecoder",
        [Layer("TransformerDecoderLayer", [2, 1, 1, 0, "gelu", 1, {"norm_first": True, "bias": False}]), 2],
        [real(2, 2), real(3, 2), {"memory_mask": hiding(2, 3)}],
    ),
]


def mapped(function, value):
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    return [mapped(function, each) for each in value] if isinstance(value, list) else function(value)


def call(function, arguments):
    named = arguments[-1] if arguments and isinstance(arguments[-1], dict) else {}
    return function(*(arguments[:-1] if named else arguments), **named)


def built(value):
    return call(getattr(nn, value.name), mapped(built, value.arguments)) if isinstance(value, Layer) else value


def listed(t):
    """Indices count from 1 in Moth, but a count of batches is a count."""
    values = (t + 1 if t.dtype == torch.int64 and t.ndim else t).tolist()
    return mapped(lambda number: float(f"{number:.10g}") if isinstance(number, float) else number, values)


def record(name, arguments, inputs):
    module, leaves = built(Layer(name, arguments)), {}
    for parameter in module.parameters():
        parameter.data = real(*parameter.shape).detach()

    def leaf(t):
        """A tensor that is given twice is one leaf."""
        if not torch.is_tensor(t) or not t.requires_grad:
            return t
        return leaves.setdefault(id(t), t.detach().requires_grad_())

    def described(value):
        if isinstance(value, Layer):
            return {"class": value.name, "arguments": mapped(described, value.arguments)}
        if not torch.is_tensor(value):
            return False if value is None else value
        number = {"leaf": list(leaves).index(id(value)) + 1} if value.requires_grad else {}
        return {"values": listed(value), "dtype": str(value.dtype).removeprefix("torch."), **number}

    def run(scale):
        results = call(module, mapped(lambda t: leaf(t) * scale if leaf(t) is not t else t, inputs))
        return [t for t in (results if isinstance(results, tuple) else [results]) if t is not None]

    before = mapped(listed, dict(module.state_dict()))
    run(0.5)
    results = run(1)
    sum(t.sin().sum() for t in results).backward()
    case = described(Layer(name, arguments)) | {"inputs": mapped(described, inputs), "before": before}
    case["parameters"] = [name for name, _ in module.named_parameters()]
    case["gradients"] = [listed(t.grad) for t in [*leaves.values(), *module.parameters()]]
    case.update(training=mapped(listed, results), buffers=mapped(listed, dict(module.named_buffers())))
    module.eval()
    evaluating = mapped(listed, run(1))
    return case | ({} if evaluating == case["training"] else {"evaluating": evaluating})


lines = [json.dumps(record(*row), separators=(",", ":")) + "\n" for row in LAYERS]
Path(__file__).with_name("layers.jsonl").write_text("".join(lines))
