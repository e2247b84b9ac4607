"""Writes operators.npz: small ONNX models with random attributes, their inputs, and what ONNX Runtime gives for them.

usage: python operators.py [FILE ROUNDS SEED]     (needs onnx and onnxruntime; the spec takes $MOTH_ONNX_CASES as FILE)
"""
import pathlib, random, sys
import numpy as np, onnxruntime
from onnx import helper, numpy_helper

FILE, ROUNDS, SEED = (sys.argv[1:] or [pathlib.Path(__file__).with_suffix(".npz"), 1, 0])
random.seed(int(SEED))
rng, pick, between, arrays = np.random.default_rng(int(SEED)), lambda *x: random.choice(x), random.randint, {}
onnxruntime.set_default_logger_severity(4)
options = onnxruntime.SessionOptions()
options.graph_optimization_level, options.intra_op_num_threads = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 1


def real(*shape, low=-2, high=2):
    return np.asarray(rng.integers(low * 64, high * 64, shape) / 64, np.float32)


def whole(low, high, *shape, dtype=np.int64):
    return np.asarray(rng.integers(low, high + 1, shape), dtype)


def some(count, low, high):
    return [between(low, high) for _ in range(count)]


class Fixed:
    """An initializer. A list or a number stands for one of int64 or float32."""

    def __init__(self, value):
        self.array = value if isinstance(value, np.ndarray) else np.array(value)
        if not isinstance(value, np.ndarray):
            self.array = self.array.astype(np.float32 if self.array.dtype.kind == "f" and self.array.size else self.array.dtype if self.array.size else np.int64)


def info(name, array):
    shape = [f"{name}_{dim}" for dim in range(array.ndim)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def case(op, *given, opset=21, outputs=1, folded=False, **attributes):
    """Records one node. With `folded`, also a model in which all its inputs are constants."""
    if folded: case(op, *[Fixed(x) if isinstance(x, np.ndarray) else x for x in given], opset=opset, outputs=outputs, **attributes)
    names, fed, fixed = [], {}, []
    for i, x in enumerate(given):
        names.append("" if x is None else f"x{i}")
        if isinstance(x, np.ndarray): fed[names[-1]] = x
        elif x is not None: fixed.append(numpy_helper.from_array((x if isinstance(x, Fixed) else Fixed(x)).array, names[-1]))
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, **{key: value for key, value in attributes.items() if value is not None})
    graph = helper.make_graph([node], op, [info(*each) for each in fed.items()], [helper.make_empty_tensor_value_info(y) for y in results], fixed)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10).SerializeToString()
    try:
        wanted = onnxruntime.InferenceSession(model, options).run(None, fed)
    except Exception as error:
        return print(op, "is left out:", str(error)[-90:].strip())
    name = f"{op} {len(arrays)}"
    arrays[f"{name}/model"] = np.frombuffer(model, np.uint8)
    arrays.update({f"{name}/in{i}": x for i, x in enumerate(fed.values(), 1)} | {f"{name}/out{i}": y for i, y in enumerate(wanted, 1)})


def pointwise():
    for op in "Asinh Atan Cos Cosh Erf Exp IsNaN Mish HardSwish Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh Selu".split():
        case(op, real(2, 3))
    for op in "Abs Ceil Floor Neg".split(): case(op, real(4), folded=True)
    for op in "Acos Asin Atanh Log Reciprocal Sqrt".split(): case(op, real(4, low=0.1, high=0.9))
    for op in "Celu Elu LeakyRelu ThresholdedRelu HardSigmoid".split(): case(op, real(6), alpha=pick(None, 0.7))
    case("Acosh", real(3, low=1))
    case("Gelu", real(6), approximate=pick("none", "tanh"))
    case("Shrink", real(6), bias=0.3)
    case("PRelu", real(2, 3), real(3))
    case("IsInf", np.array([np.inf, -np.inf, np.nan, 1], np.float32), detect_negative=pick(0, 1), detect_positive=pick(0, 1))
    case("Clip", real(6), pick(None, -0.5, real()), pick(None, 0.5, -1.0))
    case("Clip", real(6), min=-0.5, opset=9)
    for op in "Add Sub Mul Div Mod Max Min Equal Less Greater LessOrEqual GreaterOrEqual".split():
        case(op, whole(-9, 9, 2, 1), whole(1, 4, 3) * pick(1, -1), folded=True)
    case("Mod", whole(-9, 9, 5), whole(2, 4) * pick(1, -1), fmod=1, folded=True)
    case("Div", real(3), 3.0, folded=True)
    case("Add", np.array([2**62, 5]), np.array([2**53 + 1]), folded=True)
    case("Mul", np.array([2**30], np.int32), np.array([3], np.int32), folded=True)
    case("Pow", pick(real(4, low=0), whole(0, 5, 4)), pick(2.0, 3, 0.5, whole(0, 3, 4)), folded=True)
    for op in "And Or Xor".split(): case(op, real(4) > 0, real(2, 1) > 0, folded=True)
    for op in "BitwiseAnd BitwiseOr BitwiseXor".split(): case(op, whole(-99, 99, 4), whole(-99, 99, 4))
    case("BitwiseNot", whole(0, 255, 4, dtype=np.uint8))
    case("BitShift", whole(0, 255, 4, dtype=np.uint8), whole(0, 7, 4, dtype=np.uint8), direction=pick("LEFT", "RIGHT"))
    case("Not", real(4) > 0, folded=True)
    for op in "Sum Mean".split(): case(op, real(2, 3), real(3), real())
    case("Where", real(3) > 0, whole(0, 9, 2, 1), whole(0, 9), folded=True)
    for to in (1, 3, 6, 7, 9, 10, 11): case("Cast", pick(real(5), whole(-300, 300, 5), real(5) > 0), to=to, folded=True)
    case("CastLike", real(3), whole(0, 1, 1), folded=True)


def reductions():
    for op in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split():
        case("Reduce" + op, real(2, 3, 4, low=0.1), pick(None, [1], [-1, 0]), keepdims=pick(0, 1))
        case("Reduce" + op, real(2, 3, low=0.1), axes=pick(None, [0]), keepdims=pick(0, 1), opset=11)
    for op in "Max Min Prod Sum Mean".split(): case("Reduce" + op, whole(-5, 5, 3, dtype=pick(np.int32, np.int64)), keepdims=pick(0, 1), folded=True)
    case("ReduceMax", real(2, 0), [1])
    for op in "ArgMax ArgMin".split(): case(op, whole(0, 2, 3, 5, dtype=np.int32), axis=pick(0, -1), keepdims=pick(0, 1), select_last_index=pick(0, 1))
    for op in "Softmax LogSoftmax Hardmax".split():
        for opset in (11, 13): case(op, real(2, 3, 2), axis=pick(None, 0, 1), opset=opset)
    case("CumSum", real(2, 4), pick(0, -1), exclusive=pick(0, 1), reverse=pick(0, 1))
    case("TopK", whole(0, 3, 2, 5), [2], axis=pick(0, 1), largest=pick(0, 1), outputs=2)
    case("TopK", real(2, 5), k=3, opset=9, outputs=2)
    case("Unique", whole(0, 2, 5, 2), axis=pick(None, 0), sorted=pick(0, 1), outputs=4)


def shapes():
    x, far = whole(0, 99, 2, 3, 4), 2**63 - 1
    case("Shape", x, start=pick(None, 1, -9), end=pick(None, -1, 9))
    case("Size", x)
    case("Reshape", x, pick([0, -1], [-1, 2, 2], [24]), folded=True)
    case("Flatten", x, axis=between(-3, 3), folded=True)
    case("Squeeze", x[:1, :, :1], *pick([], [[0]], [[-1, 0]]), folded=True)
    case("Unsqueeze", x, axes=[-1, 1], opset=11, folded=True)
    case("Transpose", x, perm=pick(None, [1, 2, 0]), folded=True)
    case("Concat", x, x[:, :1], x[:, :0], axis=pick(1, -2), folded=True)
    for _ in range(6):
        case("Slice", x, [pick(-9, -2, 0, 1, 9, far), 0], [pick(-far, -9, -1, 0, 2, 9), far], [pick(1, -1), 0], [pick(1, 2, -1, -2), 1], folded=True)
    case("Slice", x, starts=[1], ends=[9], opset=9)
    case("Split", x, [1, 0, 3], axis=2, outputs=3, folded=True)
    case("Split", whole(0, 9, 7), num_outputs=3, outputs=3, folded=True)
    case("Expand", x[:, :1], pick([2, 1, 2, 1], [3, 4]), folded=True)
    case("Tile", x, some(3, 0, 2))
    for mode in "constant reflect edge wrap".split(): case("Pad", real(2, 4, 5), some(4, 0, 3), pick(None, 1.5, real()), [-1, 1], mode=mode)
    case("Pad", real(4, 5), some(4, -1, 2))
    case("Pad", real(2, 3), pads=some(4, 0, 2), value=2.0, opset=9)
    case("CenterCropPad", real(5, 4), some(2, 2, 7))
    case("DepthToSpace", real(1, 8, 2, 1), blocksize=2, mode=pick("DCR", "CRD"))
    case("SpaceToDepth", real(1, 2, 4, 2), blocksize=2)
    case("Trilu", real(2, 3, 4), between(-2, 2), upper=pick(0, 1))
    case("ConstantOfShape", pick([3], [2, 0], [70], []), value=numpy_helper.from_array(pick(real(1), whole(0, 9, 1), real(1) > 0)))
    for ends in ((0, 5, 1), (9, -3, -4), (3, 3, 1), (0, 100, 1), (0.5, 2.0, 0.3)): case("Range", *ends)
    case("EyeLike", x[0], k=between(-1, 2), dtype=pick(None, 1))
    case("Dropout", real(3), 0.5, outputs=2)


def indexing():
    x = whole(0, 99, 3, 2, 4)
    for shape in ((), (2,), (2, 1)): case("Gather", x, Fixed(whole(-2, 1, *shape)), axis=between(-3, 2), folded=True)
    case("Gather", real(4, 2), whole(-4, 3, 2, 3, dtype=np.int32))
    case("GatherElements", x, whole(-2, 1, 2, 2, 3), axis=between(-3, 2))
    case("GatherND", x, whole(-2, 1, 3, 2, pick(1, 2)), batch_dims=pick(0, 1))
    for reduction in "add mul max min".split():
        case("ScatterElements", real(3, 4), whole(-3, 2, 2, 3), real(2, 3), axis=pick(0, 1), reduction=reduction)
        case("ScatterND", real(3, 2, 2), whole(-2, 1, 4, 2), real(4, 2), reduction=reduction)
    case("ScatterND", x, np.array([[2], [0]]), x[:2] + 1)
    case("Scatter", real(3), np.array([2, 0]), real(2), opset=9)
    case("Compress", x, real(2) > 0, axis=pick(None, 0, -1))
    case("NonZero", x % 3)
    case("OneHot", whole(-5, 5, 2, 3), 4, Fixed(real(2)), axis=between(-3, 2))
    case("ReverseSequence", x, whole(1, 2, 3), batch_axis=0, time_axis=1)


def sliding(count):
    auto = pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = some(count, 0, 1)
    pads = pick(None, pads * 2, pads + some(count, 0, 1)) if not auto else None
    return dict(auto_pad=auto, pads=pads, strides=pick(None, some(count, 1, 3)), dilations=None if auto else pick(None, some(count, 1, 2)))


def networks():
    for count in (1, 2, 2, 3):
        x, kernel, group = real(2 if count < 3 else 1, 2, *some(count, 5, 7 if count < 3 else 5)), some(count, 2, 3), pick(1, 2)
        case("Conv", x, Fixed(real(2, 2 // group, *kernel)), pick(None, Fixed(real(2))), group=group, **sliding(count))
        small, windows = x[(..., *[slice(2)] * count)].copy(), sliding(count)
        extra = pick(None, [between(0, stride - 1) for stride in windows["strides"] or [1] * count])
        case("ConvTranspose", small, Fixed(real(2, 1, *kernel)), pick(None, Fixed(real(group))), group=group, output_padding=extra, **windows)
        for op, more in (("MaxPool", dict(outputs=pick(1, 2), storage_order=pick(0, 1))), ("AveragePool", dict(count_include_pad=pick(0, 1))), ("LpPool", dict(p=pick(2, 3)))):
            windows = sliding(count)
            if "SAME" in (windows["auto_pad"] or ""): windows["strides"] = some(count, 1, 2)
            case(op, x, kernel_shape=kernel, ceil_mode=0 if windows["auto_pad"] else pick(0, 1), **windows, **more)
    x = real(2, 4, 3, 3)
    case("ConvTranspose", x, Fixed(real(4, 1, 3, 3)), strides=[2, 2], output_shape=some(2, 5, 7))
    case("MaxUnpool", real(1, 1, 2, 2), np.array([[[[5, 2], [8, 15]]]]), kernel_shape=[2, 2], strides=[2, 2])
    case("Col2Im", real(2, 8, 6), [3, 5], [2, 2], strides=[1, 2], pads=[0, 1, 0, 1])
    for op in "GlobalAveragePool GlobalMaxPool GlobalLpPool MeanVarianceNormalization".split(): case(op, x)
    case("BatchNormalization", x, *[Fixed(real(4, low=0.5)) for _ in range(4)], epsilon=0.01)
    case("BatchNormalization", x, *[Fixed(real(4, low=0.5)) for _ in range(4)], training_mode=1, outputs=3)
    for op, more in (("InstanceNormalization", {}), ("GroupNormalization", dict(num_groups=2))): case(op, x, Fixed(real(4)), Fixed(real(4)), **more)
    case("LayerNormalization", x, Fixed(pick(real(3, 3), real(3))), pick(None, Fixed(real(3, 3))), axis=-2, outputs=pick(1, 3))
    case("RMSNormalization", x, Fixed(real(3)), opset=23)
    case("LpNormalization", x, p=pick(1, 2), axis=1)
    case("LRN", x, size=3, alpha=0.5)
    for op in "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss".split():
        case(op, real(3, 4, 2), whole(0, 3, 3, 2), pick(None, Fixed(real(4, low=0.5))), ignore_index=pick(None, 1, -1), reduction=pick("none", "sum", "mean"))
    case("MatMul", real(2, 1, 2, 3), pick(real(3), real(4, 3, 2)))
    case("Gemm", real(3, 3), real(3, 3), pick(None, Fixed(real(3)), real(3, 1), real()), transA=pick(0, 1), transB=pick(0, 1), alpha=pick(None, 0.5), beta=pick(None, 2.0))
    case("Einsum", real(2, 3, 2), real(3, 4), equation="...ij, ik -> ...kj")
    case("Det", real(2, 3, 3))
    case("Attention", real(2, 3, 8), real(2, 3, 4), real(2, 3, 4), pick(None, real(3, 3)), q_num_heads=4, kv_num_heads=2, is_causal=pick(0, 1), softcap=pick(None, 2.0), opset=23)
    case("Attention", real(1, 2, 2, 4), real(1, 1, 2, 4), real(1, 1, 2, 4), None, real(1, 1, 3, 4), real(1, 1, 3, 4), is_causal=pick(0, 1), outputs=3, opset=23)
    case("RotaryEmbedding", real(2, 2, 3, 6), Fixed(real(9, 2)), Fixed(real(9, 2)), whole(0, 8, 2, 3), interleaved=pick(0, 1), rotary_embedding_dim=4, opset=23)
    case("TensorScatter", real(2, 5, 2), real(2, 2, 2), whole(0, 3, 2), mode=pick("linear", "circular"), opset=24)


def recurrent():
    for op, gates, outputs in (("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)):
        for is_usual in (True, False, False):
            direction, more = pick("forward", "reverse", "bidirectional"), {}
            d = 2 if direction == "bidirectional" else 1
            rest = [pick(None, Fixed(real(d, gates * 4))), None if is_usual else pick(None, whole(1, 4, 3, dtype=np.int32)), pick(None, real(d, 3, 2))]
            if op == "LSTM": rest += [pick(None, real(d, 3, 2)), None if is_usual else pick(None, Fixed(real(d, 6)))]
            if op == "GRU": more["linear_before_reset"] = 1 if is_usual else pick(0, 1)
            if op == "LSTM" and not is_usual: more["input_forget"] = pick(0, 0, 1)
            if not is_usual: more |= dict(clip=pick(None, 0.8), activations=pick(None, ["Softsign", "Relu", "Tanh"][: min(gates, outputs)] * d))
            case(op, real(4, 3, 5), Fixed(real(d, gates * 2, 5) / 2), Fixed(real(d, gates * 2, 2) / 2), *rest, hidden_size=2, direction=direction, outputs=outputs, **more)


def resampling():
    for mode in ("nearest", "nearest", "linear", "cubic"):
        for coordinates in "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric".split():
            target = pick([[1.0, 1.0, pick(0.5, 0.7, 1.5, 2.0), pick(0.6, 1.0, 3.0)]], [None, [1, 1, pick(1, 3, 7, 11), pick(2, 6, 13)]])
            more = dict(nearest_mode=pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")) if mode == "nearest" else dict(antialias=pick(0, 0, 1))
            if mode == "cubic": more |= dict(exclude_outside=pick(0, 1), cubic_coeff_a=pick(None, -0.5))
            case("Resize", real(1, 1, pick(4, 5, 10), 6), None, *target, mode=mode, coordinate_transformation_mode=coordinates, **more)
    x = real(1, 2, 4, 5)
    case("Resize", x, [0.0, 0.0, 0.2, -0.1, 1.0, 1.0, 0.9, 1.3], None, [1, 2, 3, 4], mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0)
    case("Resize", x, None, None, [7, 7], axes=[2, 3], keep_aspect_ratio_policy=pick("not_larger", "not_smaller"))
    for op, opset in (("Upsample", 9), ("Resize", 10)): case(op, x, [1.0, 1.0, 2.0, pick(1.5, 3.0) if opset == 9 else pick(0.6, 1.5)], mode=pick("nearest", "linear"), opset=opset)
    case("GridSample", x, real(1, 2, 3, 2) * 0.77, mode=pick("linear", "nearest", "cubic"), padding_mode=pick("zeros", "reflection"), align_corners=pick(0, 1))
    case("AffineGrid", real(1, 2, 3), [1, 1, 3, 2], align_corners=pick(0, 1))
    corners = real(3, 2, low=0)
    boxes = np.concatenate([corners, corners + real(3, 2, low=0, high=5)], 1)
    case("RoiAlign", x, boxes, whole(0, 0, 3), output_height=2, output_width=3, sampling_ratio=pick(0, 2), spatial_scale=pick(None, 0.5), opset=pick(10, 16))
    case("NonMaxSuppression", real(2, 8, 4, low=0), rng.random((2, 2, 8), np.float32), [3], [0.2], pick(None, [0.4]), center_point_box=pick(0, 1))


def quantized():
    x, dtype = real(2, 4, 3), pick(np.uint8, np.int8)
    q = lambda *shape: whole(0, 127, *shape, dtype=dtype)
    for shape, block in (((), None), ((4,), None), ((2, 2, 3), 2)):
        scale, zero = Fixed(np.asarray(real(*shape, low=0.5) / 64)), Fixed(q(*shape))
        case("QuantizeLinear", x, scale, zero, block_size=block)
        case("DequantizeLinear", q(2, 4, 3), scale, pick(None, zero), block_size=block)
    case("QuantizeLinear", x, 0.01)
    case("DynamicQuantizeLinear", pick(x, abs(x), -abs(x), 0 * x), outputs=3)
    case("MatMulInteger", q(2, 3), Fixed(q(3, 4)), pick(None, Fixed(q())), pick(None, Fixed(q(4))))
    case("ConvInteger", q(1, 2, 3, 3), Fixed(q(2, 2, 2, 2)), Fixed(q()), pads=[1, 0, 1, 1])
    case("QLinearMatMul", q(2, 3), 0.11, Fixed(q()), Fixed(q(3, 4)), 0.013, Fixed(q()), 0.23, Fixed(q()))
    case("QLinearConv", q(1, 2, 3, 3), 0.11, Fixed(q()), Fixed(q(2, 2, 2, 2)), [0.013, 0.02], Fixed(q(1).repeat(2)), 0.37, Fixed(q()), Fixed(whole(-999, 999, 2, dtype=np.int32)), pads=[1, 1, 1, 1])


def signals():
    case("DFT", real(2, 6, pick(1, 2)), pick(None, 4, 9), 1, inverse=pick(0, 1))
    case("DFT", real(2, 6, 3, 1), onesided=1, opset=17)
    case("STFT", real(2, 20, 1), 4, Fixed(real(8)), onesided=pick(0, 1))
    for op in "HannWindow HammingWindow BlackmanWindow".split(): case(op, 7, periodic=pick(0, 1))
    case("MelWeightMatrix", 5, 32, 8000, 100.0, 3900.0)


for _ in range(int(ROUNDS)):
    for family in (pointwise, reductions, shapes, indexing, networks, recurrent, resampling, quantized, signals): family()
np.savez_compressed(FILE, **arrays)
