"""Python's arithmetic on tensors of one element, with Python's special cases."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

DTYPES = {
    float: torch.float64,
    np.float64: torch.float64,
    int: torch.int64,
    bool: torch.bool,
    np.bool_: torch.bool,
}
EXACT_INTEGERS = 2**53  # up to here a float64 holds each

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MATH_WITH_A_DOMAIN = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos")
MATH = (*_MATH_WITH_A_DOMAIN, "tanh", "isnan", "isinf", "isfinite", "floor", "ceil")
_OPERATORS = (*ARITHMETIC, *COMPARISONS, "neg", "pos", "abs", "and_", "or_", "xor", "invert")

_mean, _sum = np.mean, np.sum  # which a recording replaces


def numpy_mean(*items: Any) -> Any:
    return _mean(items)


def numpy_sum(*items: Any) -> Any:
    return _sum(items)


# These give a float64, and never raise.
NUMPY: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(np, name): getattr(torch, name) for name in (*_MATH_WITH_A_DOMAIN, "tanh", "abs")},
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    numpy_mean: lambda *items: sum(items) / len(items),
    numpy_sum: lambda *items: sum(items),
}

# Each takes tensors of one type.
ON_TENSORS: dict[Callable[..., Any], Callable[..., torch.Tensor]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS},
    **{getattr(math, name): getattr(torch, name) for name in MATH},
    **NUMPY,
    float: torch.clone,
    int: torch.trunc,
    round: torch.round,
    # The first argument stays unless the second beats it, which matters for a NaN.
    max: lambda a, b: torch.where(b > a, b, a),
    min: lambda a, b: torch.where(b < a, b, a),
}

DIVISIONS = {operator.truediv, operator.floordiv, operator.mod}
TO_INTEGERS = {int, round, math.floor, math.ceil}
# Where Python raises for these, their result on tensors is not finite.
PARTIAL = {operator.pow, *TO_INTEGERS, *(getattr(math, name) for name in _MATH_WITH_A_DOMAIN)}
# Their integers can outgrow int64.
GROWING = {operator.add, operator.sub, operator.mul, operator.pow, *TO_INTEGERS}
# They give an int if their operands are ints.
KEEPING_TYPES = {
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.neg, operator.pos, operator.abs, max, min),
}


def round_to_digits(number: Any, digits: int) -> Any:
    """It has no form on tensors, since Python rounds the decimal number exactly."""
    return round(number, digits)
