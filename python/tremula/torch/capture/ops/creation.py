"""Operators that make a tensor from nothing but its shape."""

import math
from typing import Any

import torch

from tremula.core.values import Operand, Value
from tremula.torch.capture.ops.registry import Call, lowers


@lowers(
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"),
    *("prims::empty_strided", "prims::empty_permuted"),
    takes_empty=True,
    takes_complex=True,
)
def zeros(call: Call, *_: Any) -> Value:
    return call.graph.full((), 0, call.dtype.to_real() if call.dtype.is_complex else call.dtype)


@lowers("ones", "ones_like", "new_ones", takes_empty=True)
def ones(call: Call, *_: Any) -> Value:
    return call.operand(1)


@lowers("full", "full_like", "new_full", "fill", "scalar_tensor", "prims::fill", takes_empty=True)
def full(call: Call, *args: Operand) -> Value:
    return call.operand(args[-1], call.dtype)


@lowers("arange")
def arange(call: Call, *bounds: float, step: float = 1) -> Value:
    start, end = bounds[:2] if len(bounds) > 1 else (0, bounds[0])
    step, count = bounds[2] if len(bounds) > 2 else step, call.shape[0]
    is_whole = all(float(x).is_integer() for x in (start, end, step))
    if not is_whole and math.ceil((end - start) / step) == count:  # as other ends may give too
        span = call.operand(end, torch.float64) - call.operand(start, torch.float64)
        call.graph.assume_size((span / step).map("ceil").to(torch.int64), count)
    return iota(call, count, start, step)


@lowers("prims::iota")
def iota(call: Call, length: int, start: float, step: float) -> Value:
    exact = torch.int64 if isinstance(start + step, int) else torch.float64
    return call.graph.arange(length, exact) * step + start
