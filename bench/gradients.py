"""Work that has gradients on. gradients.lua is its twin."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

from timing import best

Step = Callable[[], torch.Tensor]


def wave(shape: tuple[int, ...], scale: float = 1) -> torch.Tensor:
    return ((torch.arange(1, math.prod(shape) + 1).double() * 0.7).sin() * scale).float().view(shape)


def with_waves(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.detach().copy_(wave(parameter.shape, 0.2))
    return model


def timed(step: Step) -> tuple[float, str]:
    note = f"{step().item():.3g}"
    return best(step), note


def chain(rounds: int) -> tuple[float, str]:
    w, x = wave((4,)).requires_grad_(), wave((4,), 0.5)

    def step() -> torch.Tensor:
        y = x
        for _ in range(rounds):
            y = (y * w + x).tanh() - w
        w.grad = None
        y.sum().backward()
        return w.grad[0]

    seconds, note = timed(step)
    return seconds / (4 * rounds), note


def gru(steps: int, batch: int, width: int) -> tuple[float, str]:
    of_input, of_state = with_waves(nn.Linear(width, 3 * width)), with_waves(nn.Linear(width, 3 * width))
    inputs, first = wave((steps, batch, width)), torch.zeros(batch, width)

    def step() -> torch.Tensor:
        h, states = first, []
        for x in inputs.unbind(0):
            a, b = of_input(x).chunk(3, 1), of_state(h).chunk(3, 1)
            reset, update = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
            h = (1 - update) * (a[2] + reset * b[2]).tanh() + update * h
            states.append(h)
        of_input.zero_grad()
        of_state.zero_grad()
        torch.stack(states).square().mean().backward()
        return of_state.weight.grad[0, 0]

    return timed(step)


def network(inputs: int, width: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    return with_waves(nn.Sequential(*layers))


def training(batch: int, width: int) -> tuple[float, str]:
    model, x, target = network(8, width, 2), wave((batch, 8)), wave((batch, 2))
    optimizer, bias = torch.optim.Adam(model.parameters(), fused=True), model[0].bias.detach()

    def step() -> torch.Tensor:
        F.mse_loss(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        return bias[0]

    return timed(step)


def penalty(batch: int, width: int) -> tuple[float, str]:
    critic, x = network(8, width, 1), wave((batch, 8))
    optimizer = torch.optim.Adam(critic.parameters(), fused=True)

    def step() -> torch.Tensor:
        at = x.detach().requires_grad_()
        score = critic(at).sum()
        (slopes,) = torch.autograd.grad(score, at, create_graph=True)
        loss = score / batch + 10 * (slopes.norm(2, 1) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return timed(step)


def springs(steps: int, points: int) -> tuple[float, str]:
    stiffness, start = torch.tensor(3.0, requires_grad=True), wave((points,))

    def step() -> torch.Tensor:
        x, v, path = start, torch.zeros(points), torch.zeros(steps, points)
        for t in range(steps):
            pull, force = (x[1:] - x[:-1]) * stiffness, torch.zeros(points)
            force[:-1].add_(pull)
            force[1:].sub_(pull)
            v = v + force * 0.01
            x = x + v * 0.01
            path[t] = x
        stiffness.grad = None
        path.square().mean().backward()
        return stiffness.grad

    return timed(step)


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.first_norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.second_norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.first_norm(x)).view(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4).unbind(0)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


def transformer_step(batch: int, length: int, width: int, depth: int) -> Step:
    blocks = [Block(width) for _ in range(depth)]
    model = with_waves(nn.Sequential(nn.Embedding(512, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 512)))
    optimizer, tokens = torch.optim.Adam(model.parameters(), fused=True), torch.arange(1, batch * length + 1) * 7 % 512

    def step() -> torch.Tensor:
        loss = F.cross_entropy(model(tokens.view(batch, length)).flatten(0, 1), tokens.flip(0))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def transformer(*sizes: int) -> tuple[float, str]:
    return timed(transformer_step(*sizes))


def transformer_peak(*sizes: int) -> tuple[float, str]:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        step = transformer_step(*sizes)
        note = f"{step().item():.3g}"
        step()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = used = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        used += event.nbytes()
        peak = max(peak, used)
    return peak, note
