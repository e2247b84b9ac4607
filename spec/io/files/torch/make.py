"""Writes the samples beside it, with PyTorch, NumPy, safetensors and Stable-Baselines3: python make.py

The samples are committed, so the specs need none of those to read them.
"""
import argparse
import collections
import io
import json
import os
import zipfile
from unittest import mock

import numpy as np
import safetensors.torch
import stable_baselines3
import torch
from torch import nn

os.chdir(os.path.dirname(os.path.abspath(__file__)))
torch.manual_seed(0)


def rezip(source, target, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


grid = torch.arange(12.0).reshape(3, 4)
tagged = torch.ones(2)
tagged.note = "an attribute"
shared = [1, 2]
values = {
    "views": {"grid": grid, "again": grid, "turned": grid.t(), "column": grid[1:, 2], "wide": grid[0].expand(2, 4)},
    "tensors": [torch.tensor(2.5), torch.zeros(0, 3), nn.Parameter(torch.ones(1)), tagged, torch.arange(5)[3:]],
    "plain": {
        "constants": [None, True, False, None],
        "nothing": None,
        "integers": [0, 255, 65535, -1, 2**31, -(2**40), 2**53, -(2**53)],
        "floats": (0.1, -1e300, float("inf")),
        "text": ["", "größe 重み 😀", "a\\u0041\n\0"],
        "bytes": [b"", b"\0\x7f\x80\xff", bytearray(b"ab")],
        "keys": {0: "zero", 1: "one", "1": "text", 2.5: "half", 7: "seven"},
        "sets": [{3}, frozenset([4]), set()],
        "shared": [shared, shared, (), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)],
        "collections": [collections.deque([1, 2], 5), collections.Counter("aa"), collections.defaultdict(list, a=[1])],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), torch.device("cuda", 1)],
        "scalars": [np.float64(0.1), np.float16(0.5), np.int8(-3), np.uint32(2**32 - 1), np.bool_(True), np.str_("é")],
        "labels": [np.array(["cat", "größe"]), np.array(["a", 1], object)],
    },
    "large": [2**53 + 1, -(2**63), 2**63, -(2**100), np.uint64(2**64 - 1)],
    "arrays": [np.arange(6, dtype=">i2").reshape(2, 3), np.asfortranarray(np.arange(6.0).reshape(2, 3))],
    "by_pair": {(0, "a"): 1},
}
for protocol in range(6):
    torch.save(values, f"protocol_{protocol}.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=protocol % 2)
torch.save(values, "zipped.pt")

NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64".split()
torch.save({name: torch.tensor([0, 1, 100]).to(getattr(torch, name)) for name in NAMES}, "types.pt")

FLOAT8 = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu".split()
float8 = {name: torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)) for name in FLOAT8}
torch.save(float8, "float8.pt")
safetensors.torch.save_file(float8 | {name + ".wide": t.float() for name, t in float8.items()}, "float8.safetensors")

with mock.patch.object(torch.serialization, "location_tag", lambda _: "cuda:0"):
    torch.save(grid, "cuda.pt")
plain = io.BytesIO()
torch.save(grid.t(), plain)
rezip(
    plain,
    "big_endian.pt",
    lambda name, data: {"byteorder": b"big", "0": grid.numpy().byteswap().tobytes()}.get(name.split("/")[-1], data),
)
torch.serialization.set_crc32_options(False)
torch.save(values, "unchecked.pt")
torch.serialization.set_crc32_options(True)

# A checkpoint after one step of training, and what its model then gives.
model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 8))
model[4].weight = model[3].weight
optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(2, 1, 3, 3)
model(x).sum().backward()
optimizer.step()
state = model.eval().state_dict()
torch.save({"epoch": 3, "model": state, "optimizer": optimizer.state_dict(), "x": x, "y": model(x)}, "checkpoint.pt")

for extension, save in ("bin", torch.save), ("safetensors", safetensors.torch.save_file):
    shards = {f"model-1.{extension}": {"a": torch.ones(2), "b": torch.zeros(1)}, f"model-2.{extension}": {"c": grid}}
    for name, tensors in shards.items():
        save(tensors, name)
    with open(f"model.{extension}.index.json", "w") as file:
        weight_map = {key: name for name, tensors in shards.items() for key in tensors}
        json.dump({"metadata": {"total_size": 60}, "weight_map": weight_map}, file, indent=2)

agent = stable_baselines3.PPO("MlpPolicy", "Pendulum-v1", n_steps=8, batch_size=8, policy_kwargs={"net_arch": [4]}, seed=0)
agent.learn(8)
with mock.patch("stable_baselines3.common.save_util.get_system_info", lambda **_: ({}, "- OS: Linux\n")):
    agent.save("ppo.zip")
rezip("ppo.zip", "ppo_deflated.zip", method=zipfile.ZIP_DEFLATED)
observations = torch.randn(5, 3).numpy()
np.savez("ppo_actions.npz", observations=observations, actions=agent.predict(observations, deterministic=True)[0])

# What Moth must refuse, or a filter leave out.
torch.save(nn.Linear(1, 1), "model.pt")
torch.jit.trace(nn.ReLU(), x).save("script.pt")
rezip(io.BytesIO(open("script.pt", "rb").read()), "script.pt", lambda name, data: b"" if "debug" in name else data)
lacking = {
    "good": torch.ones(1),
    "args": argparse.Namespace(lr=0.1),
    "complex": torch.ones(1, dtype=torch.complex64),
    "sparse": torch.eye(2).to_sparse(),
    "meta": torch.ones(1, device="meta"),
    "negated": torch.ones(1)._neg_view(),
    "class": nn.Linear,
    "keys": {None: 1},
}
torch.save(lacking, "lacking.pt")
