"""Recurrent layers, and the update of the PPO example. recurrent.lua is its twin."""

import math

import torch
from torch import nn
from torch.distributions import Categorical

from timing import best


def wave(shape: tuple[int, ...], scale: float) -> torch.Tensor:
    return (torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).square().sin() * scale).float().view(shape)


def filled(module: nn.Module, scale: float) -> nn.Module:
    for parameter in module.parameters():
        parameter.detach().copy_(wave(parameter.shape, scale))
    return module


def layer(name: str, steps: int, batch: int, size: int) -> tuple[float, float]:
    model, x = filled(getattr(nn, name)(size, size), size**-0.5), wave((steps, batch, size), 1)

    def run() -> None:
        model(x)[0].sum().backward()
        model.zero_grad()

    seconds = best(run)
    model(x)[0].sum().backward()
    return seconds, model.weight_hh_l0.grad.norm().item()


def ppo() -> tuple[float, float]:
    steps, carts, width = 25, 32, 32
    memory = nn.GRU(3, width)
    actor, critic = (nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, size)) for size in (2, 1))
    parameters = list(filled(nn.ModuleList([memory, actor, critic]), 0.2).parameters())
    optimizer, numbers = torch.optim.Adam(parameters, lr=5e-3, fused=True), wave((5, steps, carts), 1)
    state, observations = wave((1, carts, width), 0.5), wave((steps, carts, 3), 1)
    actions, log_probs, advantages = (numbers[0] > 0).long(), numbers[1] * 0.2 - 0.7, numbers[2]
    returns, alive = numbers[3] + 1, numbers[4] > -0.9

    def learn() -> torch.Tensor:
        features, _ = memory(observations, state)
        policy, values = Categorical(logits=actor(features)), critic(features).squeeze(2)
        ratio = (policy.log_prob(actions) - log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        losses = 0.5 * (values - returns).square() - gain - 0.01 * policy.entropy()
        loss = (losses * alive).sum() / alive.sum()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    loss = [learn().item() for _ in range(5)][-1]
    return best(learn), loss
