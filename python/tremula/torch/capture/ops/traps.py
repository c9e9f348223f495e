"""Checks that stop a call: assertions and floating-point exceptions."""

import math

import torch

from tremula.core.values import Value
from tremula.torch.capture.ops.registry import Call, functional_name, lowers
from tremula.torch.private import OpOverload

_COMPARISONS = ("lt", "le", "gt", "ge")


def _any(flags: Value) -> Value:
    return flags.reduce("max", range(flags.rank))


def trap_floating_point(op: OpOverload, operands: list[Value], results: list[Value]) -> None:
    """Fails the call if the operator makes a NaN or an infinity of its own, or orders a NaN."""
    operands, results = ([x for x in xs if x.dtype.is_floating_point] for xs in (operands, results))

    def trap(happened: Value, what: str) -> None:
        happened.check_range(1, f"Floating-point exception in {op}: {what}.")

    if functional_name(op) in _COMPARISONS:
        for operand in operands:
            trap(_any(operand.ne(operand)), "a NaN was compared")
    fills = "fill" in op.name() or op.name().endswith(("_like", "where")) or "pad" in op.name()
    for result in results if operands and not fills else ():
        made_nan = _any(result.ne(result))
        made_infinity = _any(result.map("abs").eq(math.inf))
        for operand in operands:
            made_nan &= ~_any(operand.ne(operand))
            made_infinity &= ~_any(operand.map("abs").eq(math.inf))
        trap(made_nan, "an invalid operation gave NaN")
        trap(made_infinity, "an overflow or a division by zero gave infinity")


@lowers("_assert_async")
def assertion(call: Call, condition: Value, message: str = "An assertion failed.") -> list[Value]:
    (~condition.to(torch.bool)).check_range(1, message)
    return []


@lowers("_linalg_check_errors")
def check_factorisation(call: Call, info: Value, name: str, is_matrix: bool) -> list[Value]:
    info.check_range(1, f"{name}: a matrix is singular or not positive definite, from row {{}}.")
    return []
