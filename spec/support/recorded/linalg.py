"""Records PyTorch's results and gradients for spec/support/as_recorded.lua. The specs have the same functions.

usage: python linalg.py, in this folder
"""

import math
import warnings

import torch
from safetensors.torch import save_file
from torch import fft, linalg

warnings.filterwarnings("ignore", "A window was not provided")
recorded = {}


def noise(*shape):
    return (torch.arange(1, math.prod(shape) + 1, dtype=torch.float64) ** 2).sin().view(shape)


def record(name, fn, *shapes):
    """Input i is noise times i. The gradients are those of the sum of the result, weighted by noise."""
    inputs = [(noise(*shape) * i).requires_grad_() for i, shape in enumerate(shapes, 1)]
    out = fn(*inputs)
    out = torch.view_as_real(out.resolve_conj()) if out.is_complex() else out
    gradients = torch.autograd.grad((out * noise(*out.shape)).sum(), inputs) if inputs else ()
    recorded[name] = torch.cat([t.detach().flatten() for t in (out, *gradients)]).float()


def squared(*tensors):
    """Without the signs of eigenvectors and singular vectors."""
    return torch.cat([t.square().flatten() for t in tensors])


for n in (3, 6):
    record(f"cholesky {n}", lambda a: linalg.cholesky(a + 8 * torch.eye(n), upper=n == 3), (n, n))
    record(f"eigh {n}", lambda a: squared(*linalg.eigh(a, "U")), (n, n))
    record(f"svd {n}", lambda a: squared(*linalg.svd(a, False), *linalg.svd(a.T, False)), (n, n - 1))
    record(f"pinv of rank 2, {n}", lambda a, b: linalg.pinv(a @ b, rtol=1e-9), (n, 2), (2, n + 1))

for name in ("fft", "ifft", "rfft", "irfft"):
    record(name, lambda x: getattr(fft, name)(x), (2, 6))
    record(name + " padded", lambda x: getattr(fft, name)(x, 7, 0, "ortho"), (3, 2))
    record(name + " cut", lambda x: getattr(fft, name)(x, n=3, norm="forward"), (5,))
    record(name + "2", lambda x: getattr(fft, name + "2")(x), (3, 4))
    record(name + "2 resized", lambda x: getattr(fft, name + "2")(x, (2, 5), (2, 0)), (3, 1, 3))
for name in ("fft", "ifft", "irfft"):
    record(name + " complex", lambda x: getattr(fft, name)(torch.view_as_complex(x)), (4, 2))
record("fftfreq", lambda: torch.cat([fft.fftfreq(4), fft.fftfreq(5, 0.1), fft.rfftfreq(4), fft.rfftfreq(5, 2)]))


def stft(*args, **named):
    return torch.stft(*args, **named, return_complex=True)


record("stft", lambda x, w: stft(x, 8, 3, window=w), (2, 11), (8,))
record("stft short window", lambda x: stft(x, 8, win_length=5, center=False, normalized=True), (12,))
record("stft two-sided", lambda x: stft(x, 5, 4, pad_mode="constant", onesided=False), (9,))
record("stft complex", lambda x: stft(torch.view_as_complex(x), 4, 2), (6, 2))

COMPLEX = {
    "arithmetic": lambda z, w: (z * w + 2 - z / w) * w.real - 3 / z + w.imag / z.conj() - (-w) / 2,
    "functions": lambda z, w: z.exp() + w.log() + z.sqrt() + z**3 + z**w + 2**w + z.square() + w.reciprocal(),
    "polar": lambda z, w: torch.polar(z.abs(), w.angle()),
    "products": lambda z, w: z @ w + (z.real + 0j) @ w + z @ (w.imag + 0j),
    "views": lambda z, w: torch.cat([z.t().flatten(), w.flip(0), z.select(-1, 1), w.real, z.roll(1, -1).view(-1)]),
    "sums": lambda z, w: z.sum(-1) + z.mean() + w.cumsum(0).sum() + torch.where(w.real > 0, w, 2).sum(),
}
for name, fn in COMPLEX.items():
    record("complex " + name, lambda z, w: fn(torch.view_as_complex(z), torch.view_as_complex(w)), (2, 3, 2), (3, 2))

save_file(recorded, "linalg.safetensors")
