"""The ops that Moth spells differently from PyTorch, or that PyTorch lacks, in PyTorch. record.py calls them."""

import math

import torch
import torch.nn.functional as F


def from_zero(position):
    """A dimension or an index, as PyTorch counts it."""
    if isinstance(position, list):
        return [from_zero(each) for each in position]
    return position if position is None else position - 1 * (position > 0)


def tensor_pair(a, b):
    """Numbers as 0-d tensors, for the ops that take only tensors."""
    dtype = torch.result_type(a, b)
    return [x if torch.is_tensor(x) else torch.tensor(x, dtype=dtype) for x in (a, b)]


def of_tensors(op):
    return lambda a, b: op(*tensor_pair(a, b))


def dtype_of(data):
    """Numbers alone give float32."""
    return torch.bool if torch.tensor(data).dtype == torch.bool else torch.float32


def count(first, last, step=1, dtype=None):
    whole = all(isinstance(number, int) for number in (first, last, step))
    values = [first + i * step for i in range(math.floor((last - first) / step + 1e-9) + 1)]
    return torch.tensor(values, dtype=dtype or (torch.int64 if whole else torch.float32))


def cut(x, dim, first=1, last=-1, step=1):
    size = x.size(dim)
    first, last = (end + size + 1 if end < 0 else end for end in (first, last))
    return x.movedim(dim, 0)[max(first, 1) - 1 : max(last, 0) : step].movedim(0, dim)


def subscript(indices):
    return tuple(slice(None) if index is False else index for index in indices)


def index_put(x, indices, values, accumulate=False):
    indices = [None if index is False else index for index in indices]
    return torch.ops.aten.index_put(x, indices, torch.as_tensor(values, dtype=x.dtype), accumulate)


def from_start(op):
    """For the ops whose indices PyTorch does not count from the end."""
    return lambda x, dim, index, *args, **named: op(x, dim, index % (x.size(dim) if x.dim() else 1), *args, **named)


def linear(x, weight, bias=None):
    return F.linear(x, weight) + bias if weight.dim() == 1 else F.linear(x, weight, bias)


def scatter_add(x, dim, index, src):
    return x.scatter_add(dim, index, src if torch.is_tensor(src) else x.new_full(index.shape, src))


def extreme(op):
    def call(x, dim=None, keepdim=False):
        if torch.is_tensor(dim):
            return op(x, dim)
        if dim is None:
            return op(x.flatten(), 0).values.reshape([1] * x.dim() if keepdim else [])
        return tuple(op(x, dim, keepdim))

    return call


def over_dims(op):
    return lambda x, dim=None, keepdim=False, **named: op(
        x, list(range(x.dim())) if dim is None else dim, keepdim, **named
    )


def prod(x, dim=None, keepdim=False, dtype=None):
    dims = list(range(x.dim())) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = sorted(each % max(x.dim(), 1) for each in dims)
    kept = [d for d in range(x.dim()) if d not in dims]
    shape = [1 if d in dims else x.size(d) for d in range(x.dim()) if keepdim or d in kept]
    rows = x.permute(kept + dims).flatten(len(kept)) if x.dim() else x
    return rows.prod(-1, dtype=dtype).reshape(shape)


def adam_step(param, grad, exp_avg, exp_avg_sq, step, beta1=0.9, beta2=0.999, **options):
    adam = torch.optim.Adam([param], betas=(beta1, beta2), **options)
    param.grad = grad
    adam.state[param] = {"step": torch.tensor(step - 1.0), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    adam.step()
    return param


def gradients(forward, grad, *variables):
    variables = [t.detach().requires_grad_() for t in variables]
    return torch.autograd.grad(forward(*variables), variables, grad)


def by_input(forward):
    """The backward op that is given the gradient, the input or its shape, and the other arguments of `forward`."""

    def backward(grad, x, *args, **named):
        x = x if torch.is_tensor(x) else grad.new_zeros(x)
        return gradients(lambda t: forward(t, *args, **named), grad, x)

    return backward


def norm_gradients(forward, grad, x, weight, shape):
    """Those of the parameters are at least float32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    weight = torch.ones(shape, dtype=wide) if weight is None else weight.to(wide)
    by_x, *others = gradients(forward, grad.to(wide), x.to(wide), weight, torch.zeros_like(weight))
    return by_x.to(x.dtype), *others


def rms_norm_backward(grad, x, shape, weight=None, eps=None):
    return norm_gradients(lambda t, w, b: F.rms_norm(t, shape, w, eps) + b, grad, x, weight, shape)[:2]


def layer_norm_backward(grad, x, shape, weight=None, eps=1e-5):
    return norm_gradients(lambda t, w, b: F.layer_norm(t, shape, w, b, eps), grad, x, weight, shape)


def batch_norm_backward(grad, x, mean=None, var=None, weight=None, training=False, eps=1e-5):
    def forward(t, w, b):
        return F.batch_norm(t, *(None if training else s.to(t.dtype) for s in (mean, var)), w, b, training, eps=eps)

    return norm_gradients(forward, grad, x, weight, x.size(1))


def cross_entropy(x, target, reduction="mean", weight=None, ignore_index=-100, label_smoothing=0):
    options = {"reduction": reduction, "ignore_index": from_zero(ignore_index), "label_smoothing": label_smoothing}
    return F.cross_entropy(x, target, weight, **options)


def attention(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return F.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale)


def attention_backward(grad, query, key, value, *args, **named):
    return gradients(lambda *inputs: attention(*inputs, *args, **named), grad, query, key, value)


def conv2d_backward_weight(grad, x, size, stride=1, padding=0, dilation=1, groups=1):
    shape = [grad.size(1), x.size(1) // groups, *(size if isinstance(size, list) else [size] * 2)]
    return torch.nn.grad.conv2d_weight(x, shape, grad, stride, padding, dilation, groups)


def nll_loss(x, target, weight=None, ignore_index=-100, reduction="mean"):
    return F.nll_loss(x, target, weight, ignore_index=from_zero(ignore_index), reduction=reduction)


def quantile(x, q, *args, **named):
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.quantile(x.to(wide), q.to(wide) if torch.is_tensor(q) else q, *args, **named).to(x.dtype)


def unique(x, sorted=True, return_inverse=False, return_counts=False, dim=None):
    values, inverse, counts = torch.unique(x, sorted, True, True, dim)
    return [values] + [inverse + 1] * return_inverse + [counts] * return_counts


def fourier(x, kind, dim, n, scale=1):
    x = x if kind == "rfft" else torch.view_as_complex(x)
    if x.numel() == 0:  # which MKL refuses
        return torch.view_as_real(x)
    y = getattr(torch.fft, kind)(x, n, dim, "forward" if kind[0] == "i" else "backward") * scale
    return y if kind == "irfft" else torch.view_as_real(y)


TRANSLATED = {
    "fourier": fourier,
    **{
        f"linalg_{name}": getattr(torch.linalg, name)
        for name in "cholesky det eigvalsh inv lstsq pinv qr slogdet solve solve_triangular svdvals".split()
    },
    "linalg_adjugate": lambda A: torch.linalg.det(A)[..., None, None] * torch.linalg.inv(A),
    "linalg_trace": lambda A: A.diagonal(0, -2, -1).sum(-1),
    "tensor": lambda data, dtype=None: torch.tensor(data, dtype=dtype or dtype_of(data)),
    "full": lambda shape, value, dtype=None: torch.full(shape, value, dtype=dtype or dtype_of(value)),
    "range": count,
    "randint": lambda low, high, shape, **named: torch.randint(low, high + 1, shape, **named),
    "slice": cut,
    "select": lambda x, dim, index: x.select(dim, from_zero(index)),
    "narrow": lambda x, dim, start, length: x.narrow(dim, from_zero(start), length),
    "index": lambda x, indices: x[subscript(indices)],
    "index_put": index_put,
    "scatter_add": from_start(scatter_add),
    **{name: from_start(getattr(torch, name)) for name in ("gather", "scatter", "index_select", "index_add")},
    "nll_loss": nll_loss,
    "quantile": quantile,
    "unique": unique,
    "unfold": torch.Tensor.unfold,
    "tensordot": lambda a, b, dims=2: torch.tensordot(a, b, from_zero(dims) if isinstance(dims, list) else dims),
    "linear": linear,
    "one_hot": lambda x, *args: F.one_hot(x.long(), *args),
    "gelu_backward": lambda grad, x, **named: torch.ops.aten.gelu_backward(grad.expand_as(x), x, **named),
    "max": extreme(torch.max),
    "min": extreme(torch.min),
    "prod": prod,
    "sort": lambda x, **named: torch.sort(x, **{**named, "stable": True}),
    "argsort": lambda x, **named: torch.argsort(x, **{**named, "stable": True}),
    "cross": torch.linalg.cross,
    "item": lambda x: torch.tensor(x.item(), dtype=torch.float64),
    "totable": lambda x: torch.tensor(x.tolist(), dtype=torch.float64),
    "adam_step_": adam_step,
    "attention": attention,
    "cross_entropy": cross_entropy,
    "embedding": lambda indices, weight, padding_idx=None: F.embedding(indices, weight, from_zero(padding_idx)),
    "adaptive_avg_pool2d_backward": lambda grad, shape: by_input(F.adaptive_avg_pool2d)(grad, shape, grad.shape[-2:]),
    "attention_backward": attention_backward,
    "avg_pool2d_backward": by_input(F.avg_pool2d),
    "batch_norm_backward": batch_norm_backward,
    "conv2d_backward_input": lambda grad, weight, shape, *args: torch.nn.grad.conv2d_input(shape, weight, grad, *args),
    "conv2d_backward_weight": conv2d_backward_weight,
    "cross_entropy_backward": by_input(cross_entropy),
    "layer_norm_backward": layer_norm_backward,
    "rms_norm_backward": rms_norm_backward,
    "max_pool2d_backward": by_input(F.max_pool2d),
    "softmax_backward": lambda grad, out, dim: torch._softmax_backward_data(grad, out, dim, out.dtype),
    "log_softmax_backward": lambda grad, out, dim: torch._log_softmax_backward_data(grad, out, dim, out.dtype),
    "tanh_backward": lambda grad, out: torch.ops.aten.tanh_backward(grad, out),
    "sigmoid_backward": lambda grad, out: torch.ops.aten.sigmoid_backward(grad, out),
    "relu_backward": lambda grad, out: torch.ops.aten.threshold_backward(grad, out, 0),
    **{name: over_dims(getattr(torch, name)) for name in ("sum", "mean", "amax", "amin", "any", "all", "logsumexp")},
    **{name: of_tensors(getattr(torch, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum")},
    **{name: of_tensors(getattr(torch, name)) for name in ("atan2", "logical_and", "logical_or", "logical_xor")},
}
