"""Prints what NumPy or safetensors reads in each file that is named: a line for each tensor, and for the metadata."""
import sys

import numpy as np
import safetensors


def show(name, dtype, shape, data):
    print(name, dtype, "x".join(map(str, shape)), bytes(data).hex())


sys.stdout.reconfigure(encoding="utf-8")
for path in sys.argv[1:]:
    if path.endswith(".safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            print(sorted((file.metadata() or {}).items()))
        with open(path, "rb") as file:  # NumPy has no bfloat16, so this takes the bytes
            for name, tensor in sorted(safetensors.deserialize(file.read())):
                show(name, tensor["dtype"], tensor["shape"], tensor["data"])
    else:
        loaded = np.load(path)
        for name, array in sorted(loaded.items()) if path.endswith(".npz") else [("array", loaded)]:
            show(name, array.dtype, array.shape, array.tobytes())
