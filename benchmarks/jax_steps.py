"""Two of the steps in step_workloads.py, as a user of JAX would write them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from step_workloads import Step
from timing import Call


def perceptron(weights: list[Any], x: Any, activation: Callable[[Any], Any]) -> Any:
    for matrix, bias in weights[:-1]:
        x = activation(x @ matrix + bias)
    return x @ weights[-1][0] + weights[-1][1]


def dqn(weights: Any, target: Any, seen: Any, action: Any, reward: Any, following: Any) -> Any:
    goal = reward + 0.99 * perceptron(target, following, jax.nn.relu).max(1)
    values = jnp.take_along_axis(perceptron(weights, seen, jax.nn.relu), action[:, None], 1)
    return jnp.square(values[:, 0] - goal).mean()


def poisson(weights: Any, _: Any, x: Any) -> Any:
    slope = jax.grad(lambda x: perceptron(weights, x, jnp.tanh).sum())
    return jnp.square(jax.grad(lambda x: slope(x).sum())(x) + jnp.sin(x)).mean()


LOSSES: dict[str, Callable[..., Any]] = {"dqn": dqn, "poisson": poisson}


def in_jax(name: str, step: Step) -> Call:
    def adam(state: Any, *arguments: Any) -> Any:
        weights, first, second, count = state
        value, slopes = jax.value_and_grad(LOSSES[name])(weights, *arguments)
        count += 1
        first = jax.tree.map(lambda m, g: m + 0.1 * (g - m), first, slopes)
        second = jax.tree.map(lambda v, g: v + 0.001 * (g * g - v), second, slopes)
        rate = 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (v**0.5 + 1e-8), weights, first, second
        )
        return (weights, first, second, count), value

    layers = [m for m in step.model.modules() if isinstance(m, torch.nn.Linear)]
    target = [(jnp.array(m.weight.detach().T), jnp.array(m.bias.detach())) for m in layers]
    state = (
        *(jax.tree.map(f, target) for f in (jnp.copy, jnp.zeros_like, jnp.zeros_like)),
        jnp.float32(0),
    )
    batch, update = [jnp.array(x) for x in step.batch], jax.jit(adam, donate_argnums=0)

    def call() -> None:
        nonlocal state
        state, loss = update(state, target, *batch)
        loss.block_until_ready()

    return call
