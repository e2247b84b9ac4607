"""A particle step and a small network, eager and compiled. compiled.lua is its twin."""

import torch
from timing import best
from torch import nn

COUNT, DT, SECONDS = 100_000, 0.01, 0.5

g = torch.tensor([0.5, -9.8, 0.25])


def particle_step(x: torch.Tensor, v: torch.Tensor, dt: float) -> None:
    v.add_((g - 0.1 * v) * dt)
    x.add_(v * dt)
    below = x < 0
    x.copy_(torch.where(below, -x, x))
    v.copy_(torch.where(below, -0.8 * v, v))


def make_network() -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))


def particles() -> float:
    x, v = torch.rand(COUNT, 3), torch.rand(COUNT, 3)
    return best(lambda: particle_step(x, v, DT), SECONDS)


def particles_compiled() -> float:
    x, v, step = torch.rand(COUNT, 3), torch.rand(COUNT, 3), torch.compile(particle_step)
    step(x, v, DT)
    return best(lambda: step(x, v, DT), SECONDS)


@torch.inference_mode()
def network() -> float:
    model, x = make_network(), torch.rand(1, 64)
    return best(lambda: model(x), SECONDS)


def network_onnx() -> float:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, model = [], make_network()
    for i, layer in enumerate(model):
        if isinstance(layer, nn.Linear):
            nodes.append(helper.make_node("Gemm", [f"x{i}", f"{i}.weight", f"{i}.bias"], [f"x{i + 1}"], transB=1))
        else:
            nodes.append(helper.make_node("Relu", [f"x{i}"], [f"x{i + 1}"]))
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x0", TensorProto.FLOAT, [1, 64])],
        [helper.make_tensor_value_info(f"x{len(model)}", TensorProto.FLOAT, [1, 8])],
        [numpy_helper.from_array(value.numpy(), name) for name, value in model.state_dict().items()],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    saved = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(saved.SerializeToString(), options)
    inputs = {"x0": torch.rand(1, 64).numpy()}
    return best(lambda: session.run(None, inputs), SECONDS)
