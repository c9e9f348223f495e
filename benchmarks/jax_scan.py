"""The MLP beside JAX, which also compiles its whole loop, with `lax.scan`."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from timing import Call, seconds_per_call
from training import prepared
from workloads import WORKLOADS, Batch, Classifier


def loss(weights: list[Any], x: Any, labels: Any) -> Any:
    for matrix, bias in weights[:-1]:
        x = jax.nn.gelu(x @ matrix + bias, approximate=False)
    matrix, bias = weights[-1]
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ matrix + bias), labels[:, None], 1).mean()


def adamw_step(state: Any, batch: Any) -> Any:
    weights, first, second, step = state
    value, gradients = jax.value_and_grad(loss)(weights, *batch)
    step += 1
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)

    def updated(w: Any, m: Any, v: Any) -> Any:
        direction = m / (1 - 0.9**step) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8)
        return w - 1e-4 * (direction + 0.01 * w)

    return (jax.tree.map(updated, weights, first, second), first, second, step), value


def in_jax(model: torch.nn.Module, batch: Batch, iterations: int) -> Call:
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
    weights = [(jnp.array(m.weight.detach().T), jnp.array(m.bias.detach())) for m in layers]
    first, second = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    state = weights, first, second, jnp.float32(0)
    pieces = [jnp.array(x.unflatten(0, (iterations, -1))) for x in batch]
    loop = jax.jit(lambda state, pieces: jax.lax.scan(adamw_step, state, pieces), donate_argnums=0)

    def call() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(loop(state, pieces))

    return call


def main() -> None:
    workload = WORKLOADS["mlp"]
    model, batch = Classifier(workload.network()), workload.batch()
    calls = {"jax": in_jax(model, batch, workload.iterations)}
    theirs, ours = seconds_per_call(calls | {"ours": prepared(workload, model, batch)}).values()
    print(
        f"mlp: {theirs / ours:.2f} times JAX, which trains {len(batch[0]) / theirs:,.0f} samples/s"
    )


if __name__ == "__main__":
    main()
