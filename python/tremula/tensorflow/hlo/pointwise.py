"""Elementwise instructions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tremula._engine import DType
from tremula.core.values import Value, apply, where
from tremula.tensorflow.hlo.importer import Importer, lowers
from tremula.tensorflow.hlo.module import Instruction

# By the engine's names. These cannot leave the range of their operands.
_EXACT = {"abs": "abs", "negate": "neg", "floor": "floor", "ceil": "ceil", "select": "select"}
_EXACT |= {"round-nearest-even": "round"} | {x: x for x in ("and", "or", "xor", "not")}
_ROUNDED = {"add": "add", "subtract": "sub", "multiply": "mul", "sine": "sin", "cosine": "cos"}
_ROUNDED |= {"exponential": "exp", "exponential-minus-one": "expm1", "log-plus-one": "log1p"}
_ROUNDED |= {x: x for x in ("log", "sqrt", "tanh", "erf", "tan", "atan2", "asin", "acos", "atan")}
_ROUNDED |= {x: x for x in ("sinh", "cosh", "asinh", "acosh", "atanh")}

_COMPARISONS: dict[str, Callable[[Any, Any], Value]] = {
    "EQ": Value.eq,
    "NE": Value.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}


def is_wide_unsigned(op: Instruction) -> bool:
    return op.element in ("U16", "U32", "U64")


def _bits(op: Instruction) -> int:
    return 8 * op.numpy_dtype.itemsize


def in_signed_order(op: Instruction, x: Value) -> Value:
    """Its own inverse."""
    return x ^ -(2 ** (_bits(op) - 1)) if is_wide_unsigned(op) else x


def in_total_order(op: Instruction, x: Value) -> Value:
    """Floats as integers: -NaN is the least, NaN the greatest, and -0 less than 0."""
    if op.element[0] not in "FB":
        return x
    signed = x.bitcast(DType[f"i{_bits(op)}"])
    return where(signed < 0, signed ^ (2 ** (_bits(op) - 1) - 1), signed)


def _as_int64(op: Instruction, x: Value) -> Value:
    wide = x.to(DType.i64)
    return wide & (2 ** _bits(op) - 1) if op.element in ("U16", "U32") else wide


def constant_of(op: Instruction) -> float | None:
    while op.opcode in ("broadcast", "reshape") or (
        op.opcode == "convert" and op.element[0] in "FB"
    ):
        op = op.operands[0]
    return float(op.literal().item()) if op.opcode == "constant" and op.size == 1 else None


@lowers(*_EXACT)
def exact(importer: Importer, op: Instruction, *operands: Value) -> Value:
    if op.opcode == "abs" and op.element[0] == "U":
        return operands[0]
    return apply(_EXACT[op.opcode], *operands)


@lowers(*_ROUNDED)
def rounded(importer: Importer, op: Instruction, *operands: Value) -> Value:
    if op.element == "PRED":
        return apply("and" if op.opcode == "multiply" else "or", *operands)
    return apply(_ROUNDED[op.opcode], *(x.widened() for x in operands))


@lowers("divide", "remainder")
def divide(importer: Importer, op: Instruction, a: Value, b: Value) -> Value:
    if op.element == "U64":
        # Halving brings the dividend into the signed range; the last bit is put right afterwards.
        quotient = where(b < 0, 0, ((apply("shift_right", a, 1) & (2**63 - 1)) / b) * 2)
        quotient += (in_signed_order(op, a - quotient * b) >= in_signed_order(op, b)).to(a.dtype)
        return where(b.eq(0), -1, quotient) if op.opcode == "divide" else a - quotient * b
    if is_wide_unsigned(op):
        a, b = _as_int64(op, a), _as_int64(op, b)
    result = apply("div" if op.opcode == "divide" else "rem", a.widened(), b.widened())
    if op.element[0] in "FB" or constant_of(op.operands[1]):
        return result
    return where(b.eq(0), -1 if op.opcode == "divide" else a, result)  # as XLA defines it


@lowers("maximum", "minimum")
def extreme(importer: Importer, op: Instruction, a: Value, b: Value) -> Value:
    return in_signed_order(op, apply(op.opcode[:3], in_signed_order(op, a), in_signed_order(op, b)))


@lowers("clamp")
def clamp(importer: Importer, op: Instruction, *operands: Value) -> Value:
    low, x, high = (in_signed_order(op, x) for x in operands)
    return in_signed_order(op, x.at_least(low).at_most(high))


@lowers("compare")
def compare(importer: Importer, op: Instruction, *operands: Value) -> Value:
    source = op.operands[0]
    if op.proto.comparison_type == "TOTALORDER":
        operands = tuple(in_total_order(source, x) for x in operands)
    a, b = (in_signed_order(source, x) for x in operands)
    return _COMPARISONS[op.proto.comparison_direction](a, b)


def _saturated(op: Instruction, x: Value) -> Value:
    """A float as an integer of the result's range. The engine's int64 saturates by itself."""
    least, most = int(np.iinfo(op.numpy_dtype).min), int(np.iinfo(op.numpy_dtype).max)
    if op.element != "U64":
        return x.to(DType.i64).at_least(least).at_most(most)
    x = x.widened()
    upper_half = (x - 2.0**63).to(DType.i64) ^ -(2**63)
    return where(x >= 2.0**63, upper_half, x.to(DType.i64).at_least(0))


@lowers("convert")
def convert(importer: Importer, op: Instruction, x: Value) -> Value:
    source = op.operands[0]
    if source.element[0] in "FB" and op.element[0] in "SU":
        return _saturated(op, x)
    if is_wide_unsigned(source):
        x = _as_int64(source, x)
    if source.element == "U64" and op.element[0] in "FB":
        return x.to(DType.f64) + (x < 0).to(DType.f64) * 2.0**64
    return x.to(DType.i64) if is_wide_unsigned(op) else x


@lowers("bitcast-convert")
def bitcast(importer: Importer, op: Instruction, x: Value) -> Value:
    source, dtype = op.operands[0], importer.dtype_of(op)
    if _bits(source) == _bits(op):
        return x.bitcast(dtype)
    # The parts of the wider number lie along the last axis of the narrower, lowest first.
    narrow, wide = sorted((_bits(source), _bits(op)))
    shifts = importer.arange(wide // narrow) * narrow
    x = x.bitcast(DType[f"i{_bits(source)}"]).to(DType.i64)
    if _bits(source) == wide:
        x = apply("shift_right", x.unsqueeze(-1), shifts)
    else:
        x = apply("shift_left", x & (2**narrow - 1), shifts).sum([-1])
    return x.to(DType[f"i{_bits(op)}"]).bitcast(dtype)


@lowers("shift-left", "shift-right-arithmetic", "shift-right-logical")
def shift(importer: Importer, op: Instruction, x: Value, count: Value) -> Value:
    if op.opcode == "shift-left":
        return apply("shift_left", x, count)
    shifted = apply("shift_right", x, count)
    if op.opcode == "shift-right-arithmetic" or op.element == "U8":
        return shifted
    copies_of_sign = apply("shift_left", importer.full((), -1, x.dtype), _bits(op) - count)
    return where((count < 0) | (count >= _bits(op)), 0, shifted & ~copies_of_sign)


@lowers("power")
def power(importer: Importer, op: Instruction, x: Value, exponent: Value) -> Value:
    x, known = x.widened(), constant_of(op.operands[1])
    if known in (1, 2, 3, 4):
        return math.prod([x] * (int(known) - 1), start=x)  # type: ignore[arg-type,return-value]
    if op.element[0] in "FB":
        return apply("pow", x, exponent.widened())
    result = importer.full(x.shape, 1, x.dtype)
    for bit in range(6):  # any base but 0, 1 and -1 has overflowed by then
        result = where((exponent & 2**bit).ne(0), result * x, result)
        x *= x
    return where(x.eq(0) & exponent.ne(0) & (exponent & 63).eq(0), 0, result)


@lowers("rsqrt")
def rsqrt(importer: Importer, op: Instruction, x: Value) -> Value:
    return 1 / x.widened().map("sqrt")


@lowers("logistic")
def logistic(importer: Importer, op: Instruction, x: Value) -> Value:
    return 1 / (1 + (-x.widened()).map("exp"))


@lowers("sign")
def sign(importer: Importer, op: Instruction, x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


@lowers("round-nearest-afz")
def round_away(importer: Importer, op: Instruction, x: Value) -> Value:
    whole = x.map("trunc")
    return whole + ((x - whole) * 2).map("trunc")


@lowers("is-finite")
def is_finite(importer: Importer, op: Instruction, x: Value) -> Value:
    return x.map("abs") < math.inf
