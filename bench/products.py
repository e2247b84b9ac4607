"""Linear layers in each precision, by PyTorch or ONNX Runtime. products.lua is its twin."""

from collections.abc import Callable

import onnxruntime
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

from timing import best

SECONDS = 0.4


def matrix(rows: int, columns: int) -> torch.Tensor:
    steps = torch.arange(1, rows * columns + 1)
    return ((steps * steps % 1009).float() / 1009 - 0.5).view(rows, columns)


def timed(fn: Callable) -> tuple[float, float]:
    return best(fn, SECONDS), torch.as_tensor(fn()).float().abs().mean().item()


def linear(kind: str, m: int, k: int, n: int) -> tuple[float, float]:
    x, weight = matrix(m, k).to(getattr(torch, kind)), matrix(n, k).to(getattr(torch, kind))
    return timed(lambda: F.linear(x, weight))


def onnx_linear(m: int, k: int, n: int) -> tuple[float, float]:
    """The weight is an initializer, which ONNX Runtime packs once, outside the timing."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [m, size]) for name, size in (("x", k), ("y", n)))
    weight = numpy_helper.from_array(matrix(n, k).t().numpy(), "weight")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "weight"], ["y"])], "linear", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, feeds = onnxruntime.InferenceSession(model.SerializeToString(), options), {"x": matrix(m, k).numpy()}
    return timed(lambda: session.run(None, feeds)[0])


def convert(source: str, target: str, rows: int) -> tuple[float, float]:
    x, dtype = matrix(rows, rows).to(getattr(torch, source)), getattr(torch, target)
    return timed(lambda: x.to(dtype))


def training(dtype: str, batch: int, width: int) -> tuple[float, float]:
    x, weights = matrix(batch, width), [(matrix(width, width) / 8).requires_grad_() for _ in range(3)]

    def gradient() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            y = x
            for weight in weights:
                weight.grad = None
                y = F.linear(y, weight).relu()
            total = y.sum()
        total.backward()
        return weights[0].grad

    return timed(gradient)
