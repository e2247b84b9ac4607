"""Records what PyTorch's recurrent layers, schedulers and distributions give, for their specs.

usage: python spec/support/recorded/toolkit.py
"""

import json
from pathlib import Path

import torch
from torch import distributions, nn
from torch.optim import lr_scheduler

torch.set_default_dtype(torch.float64)

# The class, its arguments, the input's shape, and the state's if one is given. A last dict names any arguments.
LAYERS = [
    ("RNN", [2, 3], [3, 2, 2], None),
    ("RNN", [1, 2, 2, "relu", False, True, 0, True], [2, 3, 1], [4, 2, 2]),
    ("LSTM", [2, 2], [3, 2, 2], None),
    ("LSTM", [1, 2, {"num_layers": 2, "bidirectional": True, "batch_first": True}], [1, 3, 1], [4, 1, 2]),
    ("LSTM", [2, 1, 2, False, True], [3, 2], [2, 1]),
    ("GRU", [2, 2], [3, 2, 2], [1, 2, 2]),
    ("GRU", [1, 1, 2, {"bidirectional": True, "bias": False}], [3, 1], None),
    ("GRU", [1, 1, 3, {"dropout": 1}], [2, 2, 1], None),
    ("RNNCell", [2, 2], [2, 2], None),
    ("RNNCell", [2, 2, False, "relu"], [2], [2]),
    ("LSTMCell", [1, 2], [2, 1], [2, 2]),
    ("LSTMCell", [2, 1, {"bias": False}], [2], None),
    ("GRUCell", [1, 2], [2, 1], [2, 2]),
    ("GRUCell", [2, 1], [2], [1]),
]

# Schedulers that step together, each a class and its arguments. With milestones, they take turns.
SCHEDULES = [
    ([("StepLR", 3)], None),
    ([("StepLR", 1, 0.5), ("LinearLR",)], None),
    ([("LinearLR", 0.9, 0, 4)], None),
    ([("CosineAnnealingLR", 3, 0.01)], None),
    ([("CosineAnnealingLR", 1)], None),
    ([("LinearLR", 0.1, 1, 2), ("CosineAnnealingLR", 5)], [2]),
    ([("CosineAnnealingLR", 4), ("LinearLR", 0.5), ("StepLR", 2)], [3, 5]),
]

# The class, the arguments of two distributions, and a value.
DISTRIBUTIONS = [
    ("Normal", {"loc": [[0.5], [-1]], "scale": [2, 0.3]}, {"loc": [1, 2], "scale": 1.5}, [0.1, -2]),
    ("Uniform", {"low": [0, -1], "high": 2}, {"low": -3, "high": [2.5, 4]}, [[0.5], [0]]),
    ("Bernoulli", {"probs": [0.2, 0.9]}, {"logits": [1, -2]}, [[1, 0], [0, 0]]),
    ("Bernoulli", {"logits": [-3, 12]}, {"probs": [0.4, 0.7]}, [1, 0]),
    ("Categorical", {"probs": [[1, 2, 5], [3, 1, 1]]}, {"logits": [[0, 1, -1], [2, 0, 0]]}, [[2], [0], [1]]),
    ("Categorical", {"logits": [0.5, -2, 3]}, {"probs": [4, 2, 1]}, [1, 2]),
]


def wave(shape, phase):
    return (torch.arange(1.0, torch.Size(shape).numel() + 1) * phase).sin().view(shape)


def record_layer(name, arguments, shape, state_shape):
    *listed, named = arguments if isinstance(arguments[-1], dict) else [*arguments, {}]
    module = getattr(nn, name)(*listed, **named)
    for i, parameter in enumerate(module.parameters()):
        parameter.data = wave(parameter.shape, i + 1)
    count = 0 if state_shape is None else 2 if "LSTM" in name else 1
    x, *state = [wave(each, i + 0.5).requires_grad_() for i, each in enumerate([shape] + count * [state_shape])]
    results = torch.utils._pytree.tree_leaves(module(x, tuple(state) if count == 2 else state[0] if count else None))
    sum((t * wave(t.shape, i + 2)).sum() for i, t in enumerate(results)).backward()
    case = {"class": name, "arguments": arguments, "input": shape, "state": state_shape}
    case["parameters"] = [[key, list(t.shape)] for key, t in module.state_dict().items()]
    return case | {"results": results, "gradients": [t.grad.flatten() for t in [x, *state, *module.parameters()]]}


def record_schedule(parts, milestones):
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "lr": 0.5}], lr=0.1)
    schedulers, rates = [getattr(lr_scheduler, name)(optimizer, *arguments) for name, *arguments in parts], []
    schedulers = [lr_scheduler.SequentialLR(optimizer, schedulers, milestones)] if milestones else schedulers
    for _ in range(9):
        rates.append([group["lr"] for group in optimizer.param_groups])
        for each in [optimizer, *schedulers]:
            each.step()
    return {"parts": parts, "milestones": milestones, "rates": rates}


def record_distribution(name, first, second, value):
    leaves = [{key: torch.tensor(each).double().requires_grad_() for key, each in own.items()} for own in (first, second)]
    p, q = (getattr(distributions, name)(**own) for own in leaves)
    results = [p.log_prob(torch.tensor(value).double()), p.entropy(), distributions.kl_divergence(p, q)]
    sum(t.sin().sum() for t in results).backward()
    fields = {"Categorical": "probs logits", "Bernoulli": "probs logits mean variance stddev"}
    case = {"class": name, "arguments": [first, second], "value": torch.tensor(value) + (name == "Categorical")}
    case["fields"] = {key: getattr(p, key) for key in fields.get(name, "mean variance stddev").split()}
    return case | {"results": results, "gradients": [{key: t.grad for key, t in own.items()} for own in leaves]}


def write(name, cases):
    def line(case):
        short = json.loads(json.dumps(case, default=torch.Tensor.tolist), parse_float=lambda x: float(f"{float(x):.9g}"))
        return json.dumps(short, separators=(",", ":")) + "\n"

    (Path(__file__).parent / name).write_text("".join(map(line, cases)))


write("recurrent.jsonl", [record_layer(*row) for row in LAYERS])
write("schedules.jsonl", [record_schedule(*row) for row in SCHEDULES])
write("distributions.jsonl", [record_distribution(*row) for row in DISTRIBUTIONS])
