"""Reductions, scans, sorting and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tremula.core.values import Value, apply, where
from tremula.torch.capture.ops.pointwise import formula
from tremula.torch.capture.ops.registry import Call, lowers

_SHORT = 128  # terms, over which float32's rounding errors stay small
_LONGEST_SORTED = 4096  # elements, of which only the median is wanted

Dims = int | Sequence[int] | None


def axes_of(x: Value, dims: Dims) -> Sequence[int]:
    """No dimension, or an empty list, means all of them."""
    return [dims] if isinstance(dims, int) else dims or range(x.rank)


def _summable(call: Call, x: Value) -> Value:
    return x.to(torch.int64) if call.dtype == torch.bool else x.to(call.dtype).widened()


def _reversed_order(x: Value) -> Value:
    return -x if x.dtype.is_floating_point else ~x


@lowers("sum")
def total(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _summable(call, x).sum(axes_of(x, dims))


@lowers("mean")
def mean(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return call.operand(x).mean(axes_of(x, dims))


@lowers("prod")
def product(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _summable(call, x).reduce("product", axes_of(x, dims))


@lowers("amax", "amin", "max.default", "min.default")
def extreme(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return x.reduce(call.name[-3:], axes_of(x, dims))


@lowers("any", "all")
def any_or_all(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    axes = () if dims == [] else axes_of(x, dims)
    return x.to(torch.bool).reduce("max" if call.name == "any" else "min", axes)


@lowers("_is_all_true", "_is_any_true")
def is_true(call: Call, x: Value) -> Value:
    return x.reduce("max" if call.name == "_is_any_true" else "min", range(x.rank))


@lowers("prims::sum", "prims::prod", "prims::amax", "prims::amin")
def primitive(call: Call, x: Value, dims: Sequence[int], output_dtype: Any = None) -> Value:
    reducer = {"sum": "sum", "prod": "product", "amax": "max", "amin": "min"}[call.name]
    return _summable(call, x).reduce(reducer, dims)


@lowers("argmax", "argmin")
def find_extreme(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return (x if call.name.endswith("max") else _reversed_order(x)).reduce(
        "argmax", axes_of(x, dim)
    )


@lowers("max.dim", "min.dim", "max.dim_max", "min.dim_min")
def extreme_with_index(call: Call, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [extreme(call, x, dim), find_extreme(call, x, dim)]


@lowers("var.correction", "var_mean.correction", "prims::var")
def variance(
    call: Call, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    x, axes = call.operand(x), axes_of(x, dims)
    average = x.mean(axes, keep=True)
    centred = x - average
    count = call.graph.real_size(x.size // average.size)
    freedom = (count - (1 if correction is None else correction)).at_least(0)
    squares, error = (centred * centred).sum(axes), centred.sum(axes)
    corrected = squares - error * error * (1 / count).to(x.dtype)  # for the average's rounding
    return [where(count > _SHORT, corrected, squares).at_least(0) / freedom.to(x.dtype), average]


@lowers("std.correction")
def deviation(call: Call, x: Value, dims: Dims = None, **options: Any) -> Value:
    return variance(call, x, dims, **options)[0].map("sqrt")


@formula("linalg_vector_norm")
def norm(x: Value, order: float = 2, dims: Dims = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dims)
    if order not in (1, 2):
        return NotImplemented
    if order == 1 or not x.rank or all(x.shape[axis] == 1 for axis in axes):
        return x.map("abs").sum(axes)
    return (x * x).sum(axes).map("sqrt")


@lowers("cumsum", "cumprod")
def running(call: Call, x: Value, dim: int) -> Value:
    if not x.rank:
        return x
    return _summable(call, x).scan("sum" if call.name == "cumsum" else "product", dim)


@lowers("cummax", "cummin")
def running_extreme(call: Call, x: Value, dim: int) -> list[Value]:
    x = x.reshape(x.shape or [1]).widened()
    best = x.scan(call.name[-3:], dim)
    positions = call.graph.positions(x.shape, dim)
    return [best, where(x.eq(best) | x.ne(x), positions, 0).scan("max", dim)]


def _sorted(x: Value, dim: int, descending: bool, count: int | None = None) -> list[Value]:
    x = x.reshape(x.shape or [1])
    order = x.argsort(dim, count, descending)
    return [x.gather(dim, order), order]


@lowers("sort")
def sort(
    call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    return _sorted(x, dim, descending)


@lowers("topk")
def topk(
    call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> list[Value]:
    return _sorted(x, dim, largest, k)


@lowers("kthvalue")
def kthvalue(call: Call, x: Value, k: int, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return [part.narrow(dim, k - 1, 1) for part in _sorted(x, dim, False, k)]


def _at_rank(x: Value, rank: Value) -> Value:
    """The element of a vector of floats that so many precede. It finds one bit in each pass."""
    x = x.widened()
    width = torch.finfo(x.dtype).bits
    whole = torch.int32 if width == 32 else torch.int64
    most = torch.iinfo(whole).max

    def in_order(bits: Value) -> Value:  # it is its own inverse
        return where(bits < 0, bits ^ most, bits)

    def narrow_down(counter: Value, found: list[Value]) -> list[Value]:
        tried = found[0] + apply("shift_left", 1, (width - 1 - counter).to(whole))
        return [where((keys < tried).to(whole).sum() <= rank.to(whole), tried, found[0])]

    keys = where(x.eq(x), in_order(x.bitcast(whole)), most)
    (key,) = x.graph.loop(width, [x.graph.full((), -most - 1, whole)], narrow_down)
    return in_order(key).bitcast(x.dtype)


@lowers("median", "nanmedian")
def median(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    if dim is None or x.rank == 0:
        x, dim = x.reshape([-1]), 0
    call.graph.assume(call.graph.size(x.shape[dim]) > 0)
    numbers = x.eq(x).to(torch.int64).sum([dim], keep=True)  # NaNs are sorted last
    middle = (numbers - 1).at_least(0) / 2
    if call.name == "median":
        middle = where(numbers.eq(x.shape[dim]), middle, numbers)
    is_long = not call.graph.is_sample and _LONGEST_SORTED < x.size < 2**31
    if is_long and len(call.outputs) == 1 and x.dtype.is_floating_point:
        return [_at_rank(x, middle.reshape(()))]
    return [part.gather(dim, middle) for part in _sorted(x, dim, False)]


def safe_softmax(x: Value, dim: int) -> Value:
    peak = x.reduce("max", [dim], keep=True)
    masked = peak.eq(-math.inf)  # such a row gives zeros
    weights = (x - where(masked, 0, peak)).map("exp")
    return weights * where(masked, 0, 1 / weights.sum([dim], keep=True))


@lowers("_softmax", "_safe_softmax")
def softmax(call: Call, x: Value, dim: int, *_: Any) -> Value:
    x = call.operand(x)
    if call.name == "_safe_softmax":
        return safe_softmax(x, dim)
    weights = (x - x.reduce("max", [dim], keep=True)).map("exp")
    return weights * (1 / weights.sum([dim], keep=True))


@lowers("_log_softmax")
def log_softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    x = call.operand(x)
    shifted = x - x.reduce("max", [dim], keep=True)
    return shifted - shifted.map("exp").sum([dim], keep=True).map("log")


@lowers("_softmax_backward_data")
def softmax_backward(
    call: Call, grad: Value, y: Value, dim: int, input_dtype: torch.dtype
) -> Value:
    grad, y = call.operand(grad), call.operand(y)
    return y * (grad - (grad * y).sum([dim], keep=True))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(
    call: Call, grad: Value, y: Value, dim: int, input_dtype: torch.dtype
) -> Value:
    grad, y = call.operand(grad), call.operand(y)
    return grad - y.map("exp") * grad.sum([dim], keep=True)
