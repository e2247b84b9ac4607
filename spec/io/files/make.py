"""Writes the samples beside it, with NumPy, safetensors and PyTorch: python make.py

The samples are committed, so the specs need none of the three to read them. saved.npz and saved.safetensors are
not made here: Moth wrote them in the release that brought `save`, and they must never change. Nor must
quantized_1.safetensors, which Moth wrote from the weight that spec/wrappers/quantized_spec.lua gives.
"""
import os
import pickle
import zipfile
from unittest import mock

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

os.chdir(os.path.dirname(os.path.abspath(__file__)))


def extremes(name):
    """A 2x3 array with the values that a wrong byte order, sign or width would change."""
    if name == "bool":
        return np.array([[True, False, False], [True, True, False]])
    if name.startswith("float"):
        return np.array([[-1.5, 0.25, 1000], [np.inf, -np.inf, np.nan]], name)
    limits = np.iinfo(name)
    return np.array([[max(limits.min, -(2**53)), 1, 2], [3, 100, min(limits.max, 2**53)]], name)


NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64".split()
arrays = {name: extremes(name) for name in NAMES}
counting = np.arange(24, dtype="float32").reshape(2, 3, 4)
shapes = {"scalar": np.array(2.5), "empty": np.zeros((0, 3), "float32"), "counting": counting}
odd_names = {name: np.array(i + 1) for i, name in enumerate(["", "0", "1e3", 'a/b "c"\\', "größe 重み", "x.npy", "_layer"])}

np.savez("little_endian.npz", **arrays)
np.savez_compressed(
    "big_endian_fortran.npz",
    **{name: np.asfortranarray(a.astype(a.dtype.newbyteorder(">"))) for name, a in arrays.items()},
)
np.savez("shapes.npz", **shapes)
np.savez_compressed("names.npz", **odd_names)
with mock.patch.object(zipfile, "ZIP64_LIMIT", 10):  # the records of an archive of over 2 GB
    np.savez("zip64.npz", **shapes)
for version in 1, 2, 3:
    with open(f"version_{version}.npy", "wb") as file:
        np.lib.format.write_array(file, counting, (version, 0))
np.save("fortran.npy", np.asfortranarray(counting))

tensors = {name: torch.from_numpy(a) for name, a in arrays.items()}
tensors["bfloat16"] = tensors["float32"].bfloat16()
safetensors.torch.save_file(tensors, "types.safetensors", {"format": "pt"})
safetensors.numpy.save_file(shapes, "shapes.safetensors")
safetensors.numpy.save_file(odd_names, "names.safetensors")

words = np.array([["cat", "größe"], ["", "😀"]])
np.savez(
    "strings.npz",
    good=counting,
    labels=words[0],
    turned=np.asfortranarray(words.astype(">U5")),
    bytes=np.array([b"a\0b", b"c"]),
    settings='{"a": 1}',
)
with zipfile.ZipFile("strings.npz", "a") as archive:
    archive.writestr("empty.json", "{}")
    archive.writestr("meta.json", '{"classes": ["cat", null], "size": 2}')
    archive.writestr("notes.txt", "[draft]")

# What Moth must refuse.
np.save("complex.npy", np.array([1j]))
np.save("object.npy", np.array([None]))
np.save("structured.npy", np.zeros(1, [("x", "f4"), ("y", "i4")]))
np.savez("objects.npz", good=counting, labels=np.array(["cat"], object))
np.savez("huge_uint64.npz", hashes=np.array([1, 2**63], "uint64"))
with open("pickle.pkl", "wb") as file:
    pickle.dump({"w": [1.0]}, file)
