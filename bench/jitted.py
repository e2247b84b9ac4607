"""Work of gradients.lua and loops.lua in JAX: under jit, with any state in donated buffers, on one thread."""

import os
from collections.abc import Callable

os.environ.update(NPROC="1", XLA_FLAGS="--xla_cpu_multi_thread_eigen=false", JAX_CPU_ENABLE_ASYNC_DISPATCH="false")

import jax
import jax.numpy as jnp
import loops
from gradients import wave
from timing import best

Layers = list[tuple[jax.Array, jax.Array]]


def waves(shape: tuple[int, ...], scale: float = 1) -> jax.Array:
    return jnp.array(wave(shape, scale).numpy())


def make_layers(*sizes: int) -> Layers:
    return [(waves((after, before), 0.2).T.copy(), waves((after,), 0.2)) for before, after in zip(sizes, sizes[1:])]


def forward(layers: Layers, x: jax.Array, activation: Callable) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def timed(layers: Layers, loss_of: Callable, data: tuple, note_of: Callable) -> tuple[float, str]:
    """Times a step of Adam. The note is of the layers and the loss after the first."""

    def update(state: tuple, data: tuple) -> tuple:
        layers, first, second, count = state
        loss, grads = jax.value_and_grad(loss_of)(layers, *data)
        count += 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
        rate, scale = 1e-3 / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
        layers = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(v) * scale + 1e-8), layers, first, second)
        return (layers, first, second, count), loss

    update = jax.jit(update, donate_argnums=0)
    state = (layers, jax.tree.map(jnp.zeros_like, layers), jax.tree.map(jnp.zeros_like, layers), jnp.zeros(()))

    def step() -> jax.Array:
        nonlocal state
        state, loss = update(state, data)
        return loss.block_until_ready()

    loss = step()
    note = f"{note_of(state[0], loss):.3g}"
    return best(step), note


def training(batch: int, width: int) -> tuple[float, str]:
    def loss_of(layers: Layers, x: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.square(forward(layers, x, jnp.tanh) - target).mean()

    data = (waves((batch, 8)), waves((batch, 2)))
    return timed(make_layers(8, width, width, 2), loss_of, data, lambda layers, _: layers[0][1][0])


def classifier(batch: int, width: int) -> tuple[float, str]:
    def loss_of(layers: Layers, x: jax.Array, labels: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(forward(layers, x, jax.nn.relu))
        return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()

    data = (waves((batch, 784)), jnp.arange(1, batch + 1) % 10)
    return timed(make_layers(784, width, 10), loss_of, data, lambda _, loss: loss)


def timed_call(fn: Callable, *args: object) -> tuple[float, str]:
    jitted, arrays = jax.jit(fn), [jnp.array(arg) for arg in args]
    return loops.timed(lambda: jitted(*arrays).block_until_ready())


def accelerations(x: jax.Array, masses: jax.Array) -> jax.Array:
    """The positions come axis by axis, which XLA runs faster than a last dimension of 3."""
    offsets = [axis[None, :] - axis[:, None] for axis in x]
    inverse = jax.lax.rsqrt(sum(offset * offset for offset in offsets) + loops.SOFTENING)
    pull = masses * inverse * inverse * inverse
    return jnp.stack([(offset * pull).sum(1) for offset in offsets])


def gravity_gradient(count: int) -> tuple[float, str]:
    return timed_call(jax.grad(lambda x, masses: jnp.square(accelerations(x, masses)).sum()), *loops.bodies(count))


def springs(steps: int, points: int) -> tuple[float, str]:
    def loss_of(k: jax.Array, start: jax.Array) -> jax.Array:
        def step(state: tuple, _: None) -> tuple:
            x, v = state
            pull = (x[1:] - x[:-1]) * k
            v = v + (jnp.pad(pull, (0, 1)) - jnp.pad(pull, (1, 0))) * loops.DT
            return (x + v * loops.DT, v), None

        (x, _), _ = jax.lax.scan(step, (start, jnp.zeros(points)), length=steps)
        return jnp.square(x).sum()

    return timed_call(jax.grad(loss_of), 3.0, loops.scattered((points,), 0.7))
