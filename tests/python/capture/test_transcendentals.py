"""How many units in the last place the functions of float64 miss, against mpmath."""

import math

import mpmath
import pytest
import torch
from torch.testing import assert_close

from support import infer

pytestmark = pytest.mark.engine_only

COUNT = 320


def between(low, high):
    return torch.rand(COUNT, dtype=torch.float64) * (high - low) + low


def sizes(low, high):
    return 10 ** between(low, high)


def both_signs(*parts):
    x = torch.cat(parts)
    return x * torch.randn(len(x)).sign()


def angles():
    quarters = between(0, 6e5).round() * (math.pi / 2)
    return [both_signs(between(0, 7), sizes(-20, 6), quarters, sizes(5, 30))]


# Each has its most units, and makes its operands.
FUNCTIONS = {
    "exp": (1.1, lambda: [torch.cat([between(-3, 3), between(-750, 709.7)])]),
    "expm1": (2, lambda: [both_signs(between(0, 3), sizes(-320, 2.85))]),
    "log": (1, lambda: [torch.cat([between(0.5, 2), sizes(-323, 308), 1 + sizes(-15, -1)])]),
    "log1p": (1.5, lambda: [torch.cat([between(-1, 2), sizes(-320, 308)])]),
    "tanh": (3, lambda: [both_signs(between(0, 2), sizes(-320, 3))]),
    "sinh": (2.5, lambda: [both_signs(between(0, 2), sizes(-320, 2.85))]),
    "cosh": (2, lambda: [both_signs(between(0, 2), between(0, 710))]),
    "asinh": (2.5, lambda: [both_signs(between(0, 2), sizes(-320, 308))]),
    "acosh": (2.5, lambda: [1 + torch.cat([between(0, 2), sizes(-16, 308)])]),
    "atanh": (2.5, lambda: [both_signs(between(0, 1), sizes(-300, 0))]),
    "sin": (1.5, angles),
    "cos": (1.5, angles),
    "tan": (3.5, angles),
    "asin": (3.5, lambda: [both_signs(between(0, 1), sizes(-300, 0))]),
    "acos": (3.5, lambda: [both_signs(between(0, 1), 1 - sizes(-16, 0))]),
    "atan": (2.5, lambda: [both_signs(between(0, 3), sizes(-300, 300))]),
    "atan2": (3, lambda: [both_signs(between(0, 3), sizes(-100, 100)) for _ in range(2)]),
    "erf": (1.5, lambda: [both_signs(between(0, 2), between(0, 7), sizes(-300, 1))]),
    "erfc": (4, lambda: [torch.cat([between(-3, 3), between(0, 28)])]),
    "lgamma": (6, lambda: [torch.cat([between(0, 3), between(0, 20), sizes(-320, 300)])]),
    "pow": (
        1,
        lambda: [
            torch.cat([between(0, 4), between(0.71, 1.41), sizes(-320, 300)]),
            both_signs(between(0, 9), between(0, 2000), between(0, 0.95)),
        ],
    ),
}
SPECIAL = [0.0, 1e-300, 0.5, 1.0, 2.0, 3.0, 800.0, 1e200, 1.7e308, math.inf, math.nan]


def units_missed(name, operands, results):
    exact = getattr(mpmath, "loggamma" if name == "lgamma" else name.replace("pow", "power"))
    with mpmath.workprec(100):
        rows = zip(results.tolist(), *(x.tolist() for x in operands))
        pairs = [(got, exact(*arguments)) for got, *arguments in rows]
        return max(abs(got - wanted) / math.ulp(wanted) for got, wanted in pairs)


@pytest.mark.parametrize("vectors", [None, "portable"])
def test_float64_misses_few_units(vectors, monkeypatch):
    if vectors:
        monkeypatch.setenv("TREMULA_VECTORS", vectors)
    operands = {name: make() for name, (_, make) in FUNCTIONS.items()}
    results = infer(lambda xs: [getattr(torch, name)(*xs[name]) for name in xs], operands)
    missed = {name: units_missed(name, operands[name], y) for name, y in zip(operands, results)}
    assert {name: n for name, n in missed.items() if not n <= FUNCTIONS[name][0]} == {}


def test_special_values_and_signs_of_zero_in_float64():
    def run(x, y):
        unary = {name: getattr(torch, name)(x) for name in FUNCTIONS.keys() - {"pow", "atan2"}}
        return {**unary, "pow": x.pow(y), "atan2": x.atan2(y)}

    values = torch.tensor([*SPECIAL, *(-x for x in SPECIAL)], dtype=torch.float64)
    # Each fills a vector, so that no neighbour sends it to the reference.
    x, y = torch.cartesian_prod(values, values).repeat_interleave(16, 0).T.contiguous()
    got, wanted = infer(run, x, y), run(x, y)
    assert_close(got, wanted, rtol=1e-15, atol=1e-323, equal_nan=True)
    for name, result in wanted.items():
        assert got[name].signbit()[result == 0].equal(result.signbit()[result == 0]), name


def test_a_power_that_float64_can_hold_is_exact():
    pairs = [(x, y) for x in range(-60, 61) for y in range(53) if abs(x) ** y < 2**53]
    x, y = torch.tensor(pairs, dtype=torch.float64).T.contiguous()
    assert infer(torch.pow, x, y).tolist() == [x**y for x, y in pairs]


def test_lgamma_of_float32():
    x = torch.cat([between(0, 3), between(0, 20), sizes(-44, 35), 1 + sizes(-7, -1)]).float()
    assert_close(infer(torch.lgamma, x).double(), x.double().lgamma(), rtol=6e-7, atol=0)


def test_inverse_error_functions_of_float32():
    y = both_signs(between(0, 1), sizes(-30, 0), 1 - sizes(-7, 0)).float()
    p = torch.cat([between(0, 1), sizes(-44, 0)]).float()
    got = infer(lambda y, p: (y.erfinv(), torch.special.ndtri(p)), y, p)
    wanted = y.double().erfinv(), torch.special.ndtri(p.double())
    assert_close([x.double() for x in got], list(wanted), rtol=1e-6, atol=0)


@pytest.mark.parametrize("order", [1, 2, 5, 9])
def test_polygamma(order):
    x = torch.cat([between(0, 12), sizes(-3, 8), between(-5, 0)])
    wanted = [float(mpmath.polygamma(order, each)) for each in x[::8].tolist()]
    assert infer(lambda x: x.polygamma(order), x)[::8].tolist() == pytest.approx(wanted, rel=1e-9)
