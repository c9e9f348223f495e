"""The special functions that probability distributions use, as series."""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from tremula.core.values import Operand, Value, apply, where
from tremula.torch.capture.ops.registry import Call, lowers

# B(2), B(4), ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 10  # from here on, the asymptotic series converge to double precision
_MOST_FACTORS = 8  # of a whole power that is multiplied out
# Fits of erfinv(y) / y for float32, in w = -log(1 - y^2), as Giles proposed.
_INVERSE_ERF_NEAR = (
    *(7.07941955e-10, -5.43665869e-09, -2.01650976e-08, 4.47690289e-07, -1.7616682e-06),
    *(-1.27040252e-05, 0.000195083113, -0.000836204258, -0.00573814499, 0.241630415, 1.62354201),
)
_INVERSE_ERF_FAR = (
    *(-456.302893, -25.3223538, 30.5111205, 7.16400605, -0.533836108, 0.558271349),
    *(0.0805943352, -0.198175032, 0.959945913),
)


def _polynomial(x: Value, highest_first: Sequence[float]) -> Value:
    total = x.graph.full((), highest_first[0], x.dtype)
    for coefficient in highest_first[1:]:
        total = total * x + coefficient
    return total


def _cotangent(x: Value) -> Value:
    """pi * cot(pi * x)"""
    return math.pi / ((x - x.map("round")) * math.pi).map("tan")


def _is_pole(x: Value) -> Value:
    return (x <= 0) & x.eq(x.map("floor"))


@lowers("digamma", "prims::digamma")
def digamma(call: Call, x: Value) -> Value:
    x = call.operand(x)
    positive = where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    result, power = far.map("log") - 0.5 / far, 1 / (far * far)
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        result, power = result - power * (bernoulli / (2 * k)), power / (far * far)
    for k in range(_SHIFT):
        result -= 1 / (positive + k)
    at_pole = where(x < 0, math.nan, -1 / x)
    return where(_is_pole(x), at_pole, where(x < 0, result - _cotangent(x), result))


def _hurwitz(s: Operand, q: Value) -> Value:
    """The sum of (q + k) ** -s over k >= 0, for positive q, by Euler and Maclaurin's formula."""

    def inverse_power(x: Value) -> Value:
        if isinstance(s, int):
            return functools.reduce(operator.mul, [1 / x] * s)
        return apply("pow", x, -s)

    far = q + _SHIFT
    edge = inverse_power(far)
    result, term = edge * (far / (s - 1) + 0.5), edge * s / far
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        result += term * (bernoulli / math.factorial(2 * k))
        term *= (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    for k in range(_SHIFT):
        result += inverse_power(q + k)
    return result


def _zeta(s: Operand, q: Value) -> Value:
    # For negative q, the terms below zero are those of two positive series, mirrored.
    fraction = q - q.map("floor")
    sign = (-1) ** s if isinstance(s, int) else apply("pow", -1.0, s)
    mirrored = (_hurwitz(s, 1 - fraction) - _hurwitz(s, 1 - q)) * sign
    result = _hurwitz(s, where(q < 0, fraction, q)) + where(q < 0, mirrored, 0)
    return where(_is_pole(q), math.inf, result)


@lowers("special_zeta", "prims::zeta")
def zeta(call: Call, s: Operand, q: Operand) -> Value:
    s, q = call.operand(s, torch.float64), call.operand(q, torch.float64)
    return where(s < 1, math.nan, where(s.eq(1), math.inf, _zeta(s, q)))


def _trigamma(x: Value) -> Value:
    positive = _hurwitz(2, where(x < 0, 1 - x, x))
    cosecant = math.pi / ((x - x.map("round")) * math.pi).map("sin")
    return where(x < 0, cosecant * cosecant - positive, positive)


@lowers("polygamma.default", "polygamma.out")
def polygamma(call: Call, order: int, x: Value) -> Value:
    if call.in_place:
        return NotImplemented
    if order == 0:
        return digamma(call, x)
    if order == 1:
        return _trigamma(call.operand(x))
    x = x.to(torch.float64)
    power = order + 1 if order < _MOST_FACTORS else call.operand(order + 1, torch.float64)
    return _zeta(power, x) * ((-1) ** (order + 1) * float(math.factorial(order)))


def _scaled_erfc(x: Value) -> Value:
    series = 1 / (2 * x * x)
    tail = (1 - series * (1 - 3 * series * (1 - 5 * series * (1 - 7 * series)))) / (
        x * math.sqrt(math.pi)
    )
    return where(
        x > (25 if x.dtype == torch.float64 else 8), tail, (x * x).map("exp") * x.map("erfc")
    )


@lowers("special_erfcx", "prims::erfcx")
def erfcx(call: Call, x: Value) -> Value:
    return _scaled_erfc(call.operand(x))


def _inverse_erfc(tail: Value) -> Value:
    """For 0 <= tail <= 1: Winitzki's approximation, then Newton's steps on the logarithm."""
    log = (tail * (2 - tail)).map("log")
    middle = 2 / (math.pi * 0.147) + log / 2
    x = ((middle * middle - log / 0.147).map("sqrt") - middle).at_least(0).map("sqrt")
    for _ in range(3):
        scaled = _scaled_erfc(x)
        x += (scaled.map("log") - x * x - tail.map("log")) * scaled * (math.sqrt(math.pi) / 2)
    return where(tail.eq(0), math.inf, x)


def _inverse_erf(y: Value, tail: Value) -> Value:
    """`tail` is 1 - |y|, which has lost too many digits where y is small."""
    if y.dtype != torch.float64:
        w = -(tail * (2 - tail)).map("log")
        root = w.map("sqrt")
        far = root * _polynomial(1 / root - 0.25, _INVERSE_ERF_FAR)
        return y * where(w < 6, _polynomial(w - 3, _INVERSE_ERF_NEAR), far)
    x, z = _inverse_erfc(tail), y * (math.sqrt(math.pi) / 2)
    series = _polynomial(z * z, (34807 / 178200, 4369 / 22680, 127 / 630, 7 / 30, 1 / 3, 1))
    return where(y.map("abs") < 0.05, series * z, where(y < 0, -x, x))


@lowers("erfinv", "prims::erf_inv")
def erfinv(call: Call, y: Value) -> Value:
    y = call.operand(y)
    return _inverse_erf(y, 1 - y.map("abs"))


@lowers("special_ndtri", "prims::ndtri")
def ndtri(call: Call, p: Value) -> Value:
    p = call.operand(p)
    return _inverse_erf(2 * p - 1, 2 * p.at_most(1 - p)) * math.sqrt(2)


@lowers(
    "i0",
    "special_i1",
    "special_i0e",
    "special_i1e",
    *(f"special_modified_bessel_i{n}" for n in "01"),
)
def modified_bessel(call: Call, x: Value) -> Value:
    order, x = int("1" in call.name), x.to(torch.float64)
    size = x.map("abs")
    series = asymptote = x.graph.full((), 1, torch.float64)
    for k in range(40, 0, -1):
        series = 1 + series * (x * x) * (1 / (4 * k * (k + order)))
    for k in range(16, 0, -1):
        asymptote = 1 + asymptote * (1 / size) * (((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    if order:
        series, asymptote = series * x / 2, where(x < 0, -asymptote, asymptote)
    scaled = where(
        size < 20,
        series * call.operand(-size).map("exp").to(x.dtype),
        asymptote / (2 * math.pi * size).map("sqrt"),
    )
    return scaled if call.name.endswith("e") else scaled * size.map("exp")
