"""Elementwise operators. Most others decompose into these."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tremula.core.values import Operand, Value, apply, where
from tremula.errors import Error
from tremula.torch.capture.ops.registry import Call, lowers
from tremula.torch.dtypes import TorchGraph, arithmetic_dtype, saturated
from tremula.torch.private import concrete

_ZERO_DIVISION = "ZeroDivisionError: an integer is divided by zero. Clamp or mask the divisor."
_ROOT_HALF = math.sqrt(0.5)


def _saturated(x: Value, dtype: torch.dtype) -> Value:
    return saturated(x, dtype) if isinstance(x.graph, TorchGraph) and x.graph.saturates() else x


def _may_overflow(name: str, args: tuple[Any, ...]) -> bool:
    """Of the arithmetic that masks are made with. Sparing the rest keeps graphs small."""
    size = abs(args[1]) if args[1:] and isinstance(args[1], int | float) else math.nan
    safe = {
        "add": size <= 1,
        "sub": size <= 1,
        "rsub": size <= 1,
        "mul": size <= 1,
        "div": size >= 1,
    }
    return not safe.get(name, True)


def formula(*names: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Lowers by a function of the operands, which arrive in the result's arithmetic type."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @lowers(*names)
        def lowering(call: Call, *args: Any, **options: Any) -> Value:
            # Booleans add and multiply as small integers.
            dtype = torch.uint8 if call.dtype == torch.bool else None
            has_value = any(isinstance(x, Value) for x in args)
            operands = [
                call.operand(x, dtype) if isinstance(x, Value) or not has_value else x for x in args
            ]
            result = function(*operands, **options)
            if result is NotImplemented:
                return result
            if _may_overflow(call.name, args):
                result = _saturated(result, call.dtype)
            return result.rounded(call.dtype)

        return function

    return register


def _register_direct(name: str, function: str) -> None:
    formula(name, f"prims::{name}")(lambda *operands: apply(function, *operands))


for _name in (
    *("neg", "abs", "mul", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "lgamma"),
    *(
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "asinh",
        "acosh",
        "atanh",
        "atan2",
    ),
):
    _register_direct(_name, _name)


@lowers(
    "floor",
    "ceil",
    "trunc",
    "round.default",
    "round.out",
    "prims::floor",
    "prims::ceil",
    "prims::trunc",
    "prims::round",
)
def to_whole(call: Call, x: Value) -> Value:
    return x.map(call.name) if x.dtype.is_floating_point else x


@formula("add", "prims::add")
def add(a: Value, b: Operand, alpha: float = 1) -> Value:
    return a + b * alpha


@formula("sub", "prims::sub")
def sub(a: Value, b: Operand, alpha: float = 1) -> Value:
    return a - b * alpha


@formula("rsub")
def rsub(a: Value, b: Operand, alpha: float = 1) -> Value:
    return b - a * alpha


@formula("addcmul")
def addcmul(x: Value, a: Value, b: Value, value: float = 1) -> Value:
    return x + a * value * b


@formula("addcdiv")
def addcdiv(x: Value, a: Value, b: Value, value: float = 1) -> Value:
    return x + a * value / b


@formula("lerp")
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, so that it is exact at both."""
    if not isinstance(weight, Value):
        weight = start.graph.full((), weight, start.dtype)
    is_late = weight.map("abs") >= 0.5
    return where(is_late, weight - 1, weight) * (end - start) + where(is_late, end, start)


def _remainder(a: Operand, b: Operand) -> Value:
    """With the sign of `a`."""
    result = apply("rem", a, b)
    if not result.dtype.is_floating_point:
        _check_divisor(b)
    return result


def _check_divisor(b: Operand) -> None:
    if isinstance(b, Value):
        b.eq(0).check_range(1, _ZERO_DIVISION)
    elif b == 0:
        raise Error(_ZERO_DIVISION)


formula("fmod", "prims::fmod")(_remainder)


def _needs_floor(remainder: Value, b: Operand) -> Value:
    return remainder.ne(0) & (remainder < 0).ne(b < 0)


@formula("remainder", "prims::remainder")
def remainder(a: Operand, b: Operand) -> Value:
    truncated = _remainder(a, b)
    return where(_needs_floor(truncated, b), truncated + b, truncated)


@formula("floor_divide")
def floor_divide(a: Operand, b: Operand) -> Value:
    truncated = _remainder(a, b)
    dtype = truncated.dtype
    quotient = (a - truncated) / b - _needs_floor(truncated, b).to(dtype)
    if not dtype.is_floating_point:
        return quotient
    by_zero = (b if isinstance(b, Value) else truncated.graph.full((), b, dtype)).eq(0)
    return where(by_zero, apply("div", a, b), quotient.map("round"))


@formula("div", "prims::div")
def div(a: Value, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    quotient = apply("div", a, b)
    if not quotient.dtype.is_floating_point:
        _check_divisor(b)
    return quotient.map("trunc") if rounding_mode and quotient.dtype.is_floating_point else quotient


def _whole_power(base: Any, exponent: Any) -> Value:
    """By squaring, so that it wraps as integers do."""
    like = base if isinstance(base, Value) else exponent
    base, exponent = (
        x if isinstance(x, Value) else like.graph.full((), x, like.dtype) for x in (base, exponent)
    )
    result = where((exponent < 0) & base.map("abs").ne(1), 0, like.graph.full((), 1, like.dtype))
    for bit in range(8 * like.dtype.itemsize):
        result = where((apply("shift_right", exponent, bit) & 1).ne(0), result * base, result)
        base *= base
    return result


@formula("pow", "prims::pow")
def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent in (0.5, -0.5):
            return base.map("sqrt") if exponent > 0 else 1 / base.map("sqrt")
        if exponent in range(-4 if base.dtype.is_floating_point else 0, 9):
            product = base.graph.full(base.shape, 1, base.dtype)
            for _ in range(abs(int(exponent))):
                product *= base
            return 1 / product if exponent < 0 else product
    if not any(isinstance(x, Value) and x.dtype.is_floating_point for x in (base, exponent)):
        return _whole_power(base, exponent)
    return apply("pow", base, exponent)


formula("reciprocal", "prims::reciprocal")(lambda x: 1 / x)
formula("rsqrt", "prims::rsqrt")(lambda x: 1 / x.map("sqrt"))
formula("exp2", "prims::exp2")(lambda x: apply("pow", 2.0, x))
formula("sign", "sgn", "prims::sign")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
formula("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
formula("tanh_backward")(lambda grad, y: grad * (1 - y * y))
formula("fmax", "prims::fmax")(lambda a, b: where(a.ne(a) | (b > a), b, a))
formula("fmin", "prims::fmin")(lambda a, b: where(a.ne(a) | (b < a), b, a))


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """(n, m), where x = 2^n * m, and m is from sqrt(1/2) to sqrt(2) if x is positive and finite."""
    bits, places = (torch.int64, 52) if x.dtype == torch.float64 else (torch.int32, 23)
    is_tiny = x < 2.0**-100  # it may be subnormal
    scaled = where(is_tiny, x * 2.0**64, x).bitcast(bits)
    n = apply("shift_right", scaled - x.graph.full((), _ROOT_HALF, x.dtype).bitcast(bits), places)
    m = (scaled - apply("shift_left", n, places)).bitcast(x.dtype)
    return where(is_tiny, n - 64, n).to(x.dtype), where((x > 0) & (x < math.inf), m, x)


@formula("log2", "prims::log2")
def log2(x: Value) -> Value:
    """Exact for powers of two."""
    n, m = _split_exponent(x)
    return n + m.map("log") * (1 / math.log(2))


@formula("log10", "prims::log10")
def log10(x: Value) -> Value:
    """Exact for powers of ten."""
    n, m = _split_exponent(x)
    wide = n.to(torch.float64) * math.log10(2) + m.map("log").to(torch.float64) * math.log10(math.e)
    if x.dtype != torch.float64:
        return wide.to(x.dtype)
    return where(apply("pow", 10.0, wide.map("round")).eq(x), wide.map("round"), wide)


@formula("sigmoid")
def sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x).map("exp"))


@formula("hypot", "prims::hypot")
def hypot(a: Value, b: Value) -> Value:
    a, b = a.to(torch.float64), b.to(torch.float64)
    is_infinite = a.map("abs").eq(math.inf) | b.map("abs").eq(math.inf)  # even beside NaN
    return where(is_infinite, math.inf, (a * a + b * b).map("sqrt"))


# What only selects among its operands is exact, so it stays in their type.


@lowers("relu")
def relu(call: Call, x: Value) -> Value:
    return where(x < 0, 0, x)


@lowers("threshold_backward")
def threshold_backward(call: Call, grad: Value, x: Value, threshold: float) -> Value:
    return where(x <= threshold, 0, grad)


@lowers("clamp")
def clamp(call: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x.to(call.dtype)
    x = x if low is None else x.at_least(call.operand(low, call.dtype))
    return x if high is None else x.at_most(call.operand(high, call.dtype))


@lowers("maximum", "clamp_min", "prims::maximum")
def maximum(call: Call, a: Operand, b: Operand) -> Value:
    return clamp(call, call.operand(a, call.dtype), b)


@lowers("minimum", "clamp_max", "prims::minimum")
def minimum(call: Call, a: Operand, b: Operand) -> Value:
    return clamp(call, call.operand(a, call.dtype), None, b)


@lowers("where.self", "where.self_out", "prims::where")
def select(call: Call, condition: Value, yes: Operand, no: Operand) -> Value:
    return where(
        condition.to(torch.bool), call.operand(yes, call.dtype), call.operand(no, call.dtype)
    )


@lowers("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    return select(call, mask, value, x)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@lowers(*_COMPARISONS, *(f"prims::{name}" for name in _COMPARISONS))
def compare(call: Call, a: Operand, b: Operand) -> Value:
    dtype = call.promoted_dtype
    if dtype != torch.int64 and not dtype.is_floating_point and not isinstance(b, Value | bool):
        limits = torch.iinfo(dtype)  # PyTorch wraps a number that is out of the tensor's range
        b = (b - limits.min) % 2**limits.bits + limits.min
    a, b = call.operand(a, dtype), call.operand(b, dtype)
    return apply("l" + call.name[1], b, a) if call.name[0] == "g" else apply(call.name, a, b)


_BITWISE = {f"bitwise_{name}": name for name in ("and", "or", "xor", "not")} | {
    "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right",
    "__lshift__": "shift_left",
    "__rshift__": "shift_right",
}


@lowers(*_BITWISE, *(f"prims::{name}" for name in _BITWISE))
def bitwise(call: Call, *operands: Operand) -> Value:
    return apply(_BITWISE[call.name], *(call.operand(x) for x in operands))


@lowers("logical_and", "logical_or", "logical_xor", "logical_not")
def logical(call: Call, *operands: Value) -> Value:
    return apply(call.name.removeprefix("logical_"), *(x.to(torch.bool) for x in operands))


@lowers("isnan")
def isnan(call: Call, x: Value) -> Value:
    return x.ne(x)


@lowers("prims::isfinite")
def isfinite(call: Call, x: Value) -> Value:
    return x.map("abs") < math.inf


@lowers("signbit", "prims::signbit")
def signbit(call: Call, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x.to(torch.int64) < 0
    return x.widened().bitcast(torch.int64 if x.dtype == torch.float64 else torch.int32) < 0


@lowers("nextafter", "prims::nextafter")
def nextafter(call: Call, x: Value, towards: Value) -> Value:
    """The bits of a float, but for its sign, count up with its magnitude."""
    if x.dtype != towards.dtype or not x.dtype.is_floating_point:
        return NotImplemented
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize]
    bits, sign = x.bitcast(integer), towards.bitcast(integer) & torch.iinfo(integer).min
    moved = where((x < towards).eq(x > 0), bits + 1, bits - 1)
    moved = where(x.eq(0), sign + 1, moved).bitcast(x.dtype)
    return where(x.ne(x) | towards.ne(towards), math.nan, where(x.eq(towards), towards, moved))


@functools.cache
def _out_of_range(source: torch.dtype, target: torch.dtype) -> list[int]:
    """What PyTorch makes of a float that is too high, too low or NaN. Processors differ."""
    with concrete():
        return torch.tensor([math.inf, -math.inf, math.nan], dtype=source).to(target).tolist()


def _converted(x: Value, dtype: torch.dtype) -> Value:
    result = _saturated(x, dtype).rounded(dtype)
    if not x.dtype.is_floating_point or dtype.is_floating_point or dtype == torch.bool:
        return result
    # Below this, small types wrap around.
    limit = 2.0**63 if dtype in (torch.int64, torch.uint8) else 2.0**31
    high, low, nan = _out_of_range(x.dtype, dtype)
    x = x.widened()
    return where(x >= limit, high, where(x < -limit, low, where(x.ne(x), nan, result)))


@lowers("_to_copy", "prims::convert_element_type")
def cast(call: Call, x: Value, *_: Any) -> Value:
    return _converted(x, call.dtype)


@lowers("copy", "prims::copy_to")
def copy(call: Call, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    if not isinstance(source, Value):
        return call.operand(source, arithmetic_dtype(call.dtype))
    # The source may have extra leading axes of one.
    return _converted(source.reshape(source.shape[max(source.rank - target.rank, 0) :]), call.dtype)
