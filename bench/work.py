"""Times work on the peer. For each line "FILE FUNCTION [ARGUMENT]..." that it reads, it calls that function of
bench/FILE.py, and answers with the seconds and any note that it returns. work.lua is its twin.
"""

import sys
from contextlib import redirect_stdout
from importlib import import_module, metadata, util

import numpy
import torch

others = "".join(f", {name} {metadata.version(name)}" for name in ("JAX", "Numba") if util.find_spec(name.lower()))
print(f"PyTorch {torch.__version__}, NumPy {numpy.__version__}{others}", flush=True)
for request in sys.stdin:
    file, function, *words = request.split()
    with redirect_stdout(sys.stderr):
        result = getattr(import_module(file), function)(*[int(word) if word.isdigit() else word for word in words])
    seconds, note = result if isinstance(result, tuple) else (result, "")
    print(seconds, note, flush=True)
