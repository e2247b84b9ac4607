"""Checks and runs the models in a folder. For model N and its run R, N.onnx gets the arrays of N-R-in.npz, and its
outputs go to N-R-out.npz. An error goes to N.txt if the model is not valid, and to N-R.txt if a run fails."""

import os
import pathlib
import sys

import numpy
import onnx
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.log_severity_level = 4


def run(path):
    try:
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        path.with_suffix(".txt").write_text(str(error))
        return
    for inputs in path.parent.glob(f"{path.stem}-*-in.npz"):
        stem = str(inputs).removesuffix("-in.npz")
        try:
            numpy.savez(f"{stem}-out.npz", *session.run(None, dict(numpy.load(inputs))))
        except Exception as error:
            pathlib.Path(f"{stem}.txt").write_text(str(error))


# A child runs the models and removes each, so that one which crashes the runtime is reported like any other.
while paths := sorted(pathlib.Path(sys.argv[1]).glob("*.onnx")):
    if os.fork() == 0:
        for path in paths:
            run(path)
            path.unlink()
        os._exit(0)
    if status := os.wait()[1]:
        path = next(path for path in paths if path.exists())
        path.with_suffix(".txt").write_text(f"the runtime crashed with the status {status}")
        path.unlink()
