"""Random sampling. The numbers are the engine's own, so a `generator` has no effect."""

from typing import Any

import torch

from tremula.core.values import Operand, Value, where
from tremula.torch.capture.ops.registry import Call, lowers
from tremula.torch.dtypes import HALVES


@lowers("rand", "rand_like")
def rand(call: Call, *_: Any, generator: Any = None) -> Value:
    uniform = call.graph.uniform(call.shape)
    if call.dtype in HALVES:  # rounding must not reach 1
        steps = 2 / torch.finfo(call.dtype).eps
        uniform = (uniform * steps).map("floor") / steps
    return call.operand(uniform)


@lowers("uniform")
def uniform(call: Call, x: Value, low: float = 0, high: float = 1, generator: Any = None) -> Value:
    drawn = (call.operand(call.graph.uniform(call.shape)) * (high - low) + low).to(call.dtype)
    return where(drawn.eq(high), low, drawn)  # rounding may reach the bound, which is excluded


@lowers("randn", "randn_like")
def randn(call: Call, *_: Any, generator: Any = None) -> Value:
    return call.operand(call.graph.normal(call.shape))


@lowers("normal.default", "normal_functional")
def fill_normal(
    call: Call, x: Value, mean: float = 0, std: float = 1, generator: Any = None
) -> Value:
    return normal(call, mean, std)


@lowers("normal")
def normal(call: Call, mean: Operand, std: Operand = 1, *_: Any, generator: Any = None) -> Value:
    return randn(call) * call.operand(std) + call.operand(mean)


@lowers("exponential")
def exponential(call: Call, x: Value, rate: float = 1, generator: Any = None) -> Value:
    return call.graph.positive_uniform(call.shape).map("log") * (-1 / rate)


@lowers("bernoulli")
def bernoulli(call: Call, x: Value, p: Operand | None = None, generator: Any = None) -> Value:
    if p is None:
        p = 0.5 if call.in_place else x
    return call.graph.uniform(call.shape) < call.operand(p, torch.float32)


@lowers("native_dropout")
def dropout(call: Call, x: Value, p: float, train: bool | None) -> list[Value]:
    p = 0 if train is False else p
    kept = call.graph.uniform(x.shape) >= p
    return [x.widened() * call.operand(kept) * (1 / (1 - p) if p < 1 else 0), kept]


def _integers(call: Call, low: int, high: int) -> Value:
    upper, lower = (
        call.graph.random_bits(call.shape).to(torch.int64) & 0x7FFFFFFF for _ in range(2)
    )
    wide = upper * 2**31 + lower
    return wide - wide / (high - low) * (high - low) + low


@lowers("randint", "randint_like")
def randint(call: Call, *args: Any, generator: Any = None) -> Value:
    bounds = args[:-1] if call.name == "randint" else args[1:]
    if any(isinstance(bound, Value) for bound in bounds):
        return NotImplemented
    return _integers(call, *(0, *bounds)[-2:])


@lowers("random.to", "random.from")
def fill_integers(call: Call, x: Value, *bounds: Any, generator: Any = None) -> Value:
    return NotImplemented if None in bounds else _integers(call, *(0, *bounds)[-2:])


@lowers("randperm")
def randperm(call: Call, count: int, generator: Any = None) -> Value:
    return call.graph.random_bits([count]).argsort(0)


@lowers("multinomial")
def multinomial(
    call: Call, weights: Value, count: int, replacement: bool = False, generator: Any = None
) -> Value:
    weights = weights.widened()
    (~(weights >= 0)).check_range(1, "torch.multinomial got a weight that is negative or NaN.")
    if replacement:
        totals = weights.scan("sum", -1)
        draws = call.graph.positive_uniform(call.shape).to(weights.dtype)
        return totals.search(draws * totals.narrow(-1, totals.shape[-1] - 1, 1))
    # The first to ring of exponential clocks with these rates.
    times = -call.graph.positive_uniform(weights.shape).map("log")
    return (times.to(weights.dtype) / weights).argsort(-1, count)
