"""Runs in PyTorch the calls that record.lua sends, one a line, and prints their results."""

import json
import re
import sys

import torch
import torch.nn.functional as F
from translations import TRANSLATED, from_zero

# The result of each op that holds indices.
INDEX_RESULT = {"argmax": 0, "argmin": 0, "argsort": 0, "nonzero": 0, "max": 1, "min": 1, "sort": 1, "topk": 1}
INDEX_RESULT |= {"cummax": 1, "cummin": 1, "median": 1, "searchsorted": 0}


# PyTorch lacks some ops in some dtypes. They are then computed in a wider one, and rounded.
WIDER = {
    "bool": "int64",
    "uint8": "int64",
    "int8": "int64",
    "int32": "int64",
    "float16": "float32",
    "bfloat16": "float32",
}


def find(name):
    if name in TRANSLATED:
        return TRANSLATED[name]
    return next(getattr(place, name) for place in (F, torch, torch.Tensor, torch.ops.aten) if hasattr(place, name))


def run(call, widen):
    kinds, tensors = dict(call["parameters"]), []

    def build(value):
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, dict):
            return value
        dtype = getattr(torch, WIDER.get(value["dtype"], value["dtype"]) if widen else value["dtype"])
        tensors.append(torch.tensor(value["values"], dtype=torch.float64).reshape(value["shape"]).to(dtype))
        return from_zero(tensors[-1]) if value.get("is_index") else tensors[-1]

    def translate(name, value):
        if kinds[name].startswith("dtype"):
            return getattr(torch, value)
        return from_zero(value) if kinds[name].startswith("dim") else build(value)

    args = [translate(name, value) for (name, _), value in zip(call["parameters"], call["args"])]
    named = {name: translate(name, value) for name, value in dict(call["named"]).items()}
    results = find(call["op"])(*args, **named)
    results = results if isinstance(results, (tuple, list)) else [results]
    results = [t if torch.is_tensor(t) else torch.tensor(t, dtype=torch.float64) for t in results]
    for i, t in enumerate(results):
        if i == INDEX_RESULT.get(call["op"]):
            results[i] = t + 1
        elif widen:
            results[i] = t.to(getattr(torch, call["dtype"]))
    return results + (tensors if call.get("writes") else [])


def answer(call):
    try:
        return run(call, widen=False)
    except RuntimeError as error:
        if not re.search("not implemented for|does not support bool", str(error)):
            raise
        return run(call, widen=True)


def show(t):
    shape, values = " ".join(map(str, t.shape)), " ".join(map(repr, t.double().flatten().tolist()))
    return f"{str(t.dtype).removeprefix('torch.')}|{shape}|{values};"


print(torch.__version__.split("+")[0])
for line in sys.stdin:
    try:
        print("".join(map(show, answer(json.loads(line)))))
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError, StopIteration) as error:
        print("!" + repr(error)[:200])
