"""What PyTorch's kernels require of their operands' values, where the lowering does not need it.

An IPU computed on regardless. So under TREMULA_STRICT=1, and for synthetic data, PopTorch leaves
these checks out, and keeps only those of the lowerings, such as an index's range.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tremula.core.values import Operand, Value, apply
from tremula.errors import Error
from tremula.torch.capture.ops.registry import Call, Function, table_entry
from tremula.torch.dtypes import TorchGraph
from tremula.torch.private import OpOverload, concrete

_PRECONDITIONS: dict[str, Callable[..., None]] = {}


def _precondition(*names: str) -> Callable[[Function], Function]:
    """The function is called as a lowering with `takes_empty` is, and gives nothing."""

    def register(function: Function) -> Function:
        _PRECONDITIONS.update(dict.fromkeys(names, function))
        return function

    return register


@functools.cache
def find_precondition(op: OpOverload) -> Callable[..., None] | None:
    return table_entry(_PRECONDITIONS, op)


def _require(holds: Value, message: str) -> None:
    # A sum, unlike `all`, can be made tile by tile along with the rest of a step.
    (~holds).to(torch.float32).sum().ne(0).check_range(1, message)


def _require_between(x: Operand | None, low: float, high: float, message: str) -> None:
    """NaN is not between any bounds."""
    if isinstance(x, Value):
        x = x.widened() if x.dtype.is_floating_point else x.to(torch.int64)
        _require((x >= low) & (x <= high), message)


def _try_to_draw(method: str, dtype: torch.dtype, *parameters: Any) -> None:
    """Lets PyTorch check a distribution's parameters, if they are numbers, on one element."""
    if not any(isinstance(x, Value) for x in parameters):
        with concrete():
            sample = torch.empty(1, dtype=dtype, device="cpu")
            getattr(sample, method)(*parameters, generator=torch.Generator())


def require_probabilities(x: Operand | None) -> None:
    _require_between(x, 0, 1, "bernoulli: a probability is NaN, or is not between 0 and 1.")


def _require_to_fit(x: Operand | None, dtype: torch.dtype, name: str) -> None:
    """As a tensor must when PyTorch reads it as a number, and converts that to `dtype`."""
    if not isinstance(x, Value) or x.dtype in (dtype, torch.bool) or dtype == torch.bool:
        return
    if dtype == torch.float16 and isinstance(x.graph, TorchGraph) and x.graph.saturates():
        return  # IPU programs fill halves with -1e9
    message = f"{name}: the value cannot be converted to {dtype} without overflow."
    if dtype.is_floating_point:
        size = x.to(torch.float64).map("abs")
        _require(~((size > torch.finfo(dtype).max) & (size < math.inf)), message)
    elif x.dtype.is_floating_point:
        x, limits = x.to(torch.float64), torch.iinfo(dtype)
        _require((x >= float(limits.min)) & (x < float(limits.max + 1)), message)
    else:  # a negative integer may wrap around to an unsigned one
        limits = torch.iinfo(dtype)
        _require_between(x, limits.min or -limits.max, limits.max, message)


@_precondition("fill", "masked_fill", "index_fill")
def fill(call: Call, *args: Any) -> None:
    if isinstance(args[-1], int | float) and not call.dtype.is_floating_point:
        with concrete():
            torch.empty(1, dtype=call.dtype, device="cpu").fill_(args[-1])
    if call.name != "fill":  # which converts a tensor as `copy_` does
        _require_to_fit(args[-1], call.dtype, call.name)


@_precondition("linspace", "logspace")
def spaced(call: Call, start: Operand, end: Operand, steps: int, base: float = 10) -> None:
    if steps == 1 and call.name == "logspace" and isinstance(start, Value):
        start = apply("pow", base, start.to(torch.float64))
    for bound in (start, end)[:steps]:
        _require_to_fit(bound, call.dtype, call.name)


@_precondition("pow.Tensor_Scalar", "pow.Scalar")
def power(call: Call, base: Any, exponent: Any) -> None:
    if isinstance(exponent, int) and exponent < 0 and not call.dtype.is_floating_point:
        raise Error("An integer cannot have a negative power. Convert it to a float first.")


@_precondition("smooth_l1_loss")
def smooth_l1_loss(call: Call, x: Any, target: Any, reduction: int = 1, beta: float = 1) -> None:
    if isinstance(beta, int | float) and beta < 0:
        raise Error(f"smooth_l1_loss: beta is {beta}, but must not be negative.")


@_precondition("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Value | None, target: Value | None, *_: Any) -> None:
    if x and target:
        x, target = x.widened(), target.widened().reshape(x.shape)
        _require(
            (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1),
            "binary_cross_entropy: an input or a target is NaN, or is not between 0 and 1.",
        )


@_precondition("multilabel_margin_loss_forward")
def multilabel_margin_loss(call: Call, x: Value | None, target: Value | None, *_: Any) -> None:
    last = math.prod(call.args[0].shape[-1:]) - 1
    message = f"multilabel_margin_loss: a target is out of range. Use -1 to {last}."
    _require_between(target, -1, last, message)


@_precondition("max_unpool2d", "max_unpool3d")
def max_unpool(call: Call, x: Value | None, indices: Value | None, size: Any, *_: Any) -> None:
    if indices:
        places = math.prod(size)
        indices.check_range(places, f"Index {{}} is out of range for a plane of {places} places.")


@_precondition("index_select", "embedding")
def select_empty_slices(call: Call, x: Value | None, *rest: Any) -> None:
    """An empty result is never lowered."""
    dim, index = rest[:2] if call.name == "index_select" else (0, rest[0])
    if x is None and index:
        extent = call.args[0].shape[dim]
        index.check_range(extent, f"Index {{}} is out of range for a dimension of size {extent}.")


@_precondition("histc")
def histc(call: Call, x: Value | None, bins: int = 100, min: float = 0, max: float = 0) -> None:
    if x and min == max and x.dtype.is_floating_point:
        _require(x.map("abs") < math.inf, "histc: the data's range is not finite. Give the range.")


@_precondition("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Value | None, upper: bool = False) -> None:
    if factor:
        rows, columns = (call.graph.positions(factor.shape, axis) for axis in (-2, -1))
        _require(rows.ne(columns) | factor.ne(0), "cholesky_inverse: the diagonal has a zero.")


@_precondition("lu_unpack", "linalg_lu_solve")
def pivots(call: Call, lu: Value | None, pivots: Value | None, *rest: Any, **_: Any) -> None:
    if call.name != "lu_unpack" or 0 not in call.shape:
        rows = call.args[0].shape[-2]
        _require_between(pivots, 1, rows, f"{call.name}: a pivot is not from 1 to {rows}.")


@_precondition("bernoulli")
def bernoulli(call: Call, x: Value | None, p: Operand | None = None, generator: Any = None) -> None:
    require_probabilities(x if p is None and not call.in_place else p)
    if p is not None:
        _try_to_draw("bernoulli_", torch.float32, p)


@_precondition("uniform", "random.from", "random.to")
def bounded(call: Call, x: Value | None, *bounds: Any, generator: Any = None) -> None:
    _try_to_draw(f"{call.name}_", call.dtype, *bounds)


@_precondition("randint", "randint_like")
def randint(call: Call, *args: Any, generator: Any = None) -> None:
    _try_to_draw("random_", call.dtype, *(args[:-1] if call.name == "randint" else args[1:]))


@_precondition("normal.Tensor_Tensor", "normal.float_Tensor")
def normal(call: Call, mean: Any, std: Value | None, generator: Any = None) -> None:
    _require_between(std, 0, math.inf, "normal: a standard deviation is negative or NaN.")


@_precondition("multinomial")
def multinomial(
    call: Call, weights: Value | None, count: int, *_: Any, generator: Any = None
) -> None:
    if count < 1:
        raise Error("torch.multinomial needs to draw at least one sample.")
    if weights:
        _require(weights.ne(math.inf), "torch.multinomial got an infinite weight.")
        _require(weights.sum([-1]) > 0, "torch.multinomial got a row without a positive weight.")
