"""Operators at the edges of what they take."""

import math

import pytest
import torch
from torch.nn import functional as F

import poptorch
import tremula
from support import Function


@pytest.mark.parametrize("dimensions", [2, 3])
def test_fractional_pooling_of_one_sample_takes_the_first_draws(dimensions):
    pool = getattr(F, f"fractional_max_pool{dimensions}d")
    draws = torch.rand(3, 2, dimensions)

    def step(x):
        return pool(x, 2, output_size=4, _random_samples=draws)

    compiled = tremula.compile(step, strict=True)
    for x in torch.randn(5, 2, *[7] * dimensions):
        assert torch.equal(compiled(x), step(x))


def test_forward_mode_derivatives_are_compiled():
    def slope(x, direction):
        return torch.func.jvp(lambda y: (y @ y.T).tanh().sum(0), (x,), (direction,))

    compiled = tremula.compile(slope, strict=True)
    for x, direction in torch.randn(5, 2, 3, 4):
        torch.testing.assert_close(compiled(x, direction), slope(x, direction))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("low", "high"), [(1, 2), (-3, 0.3), (1000, 1016)])
def test_a_uniform_draw_from_a_key_stays_below_its_upper_bound(dtype, low, high):
    model = Function(lambda x: torch.empty_like(x).uniform_(low, high))
    drawn = poptorch.inferenceModel(model)(torch.zeros(400_000, dtype=dtype))
    assert low <= drawn.min() < drawn.max() < high
    assert drawn.double().mean() == pytest.approx((low + high) / 2, abs=(high - low) / 7)


def test_strict_poptorch_computes_a_cross_entropy_of_nan_as_an_ipu_did(monkeypatch):
    monkeypatch.setenv("TREMULA_STRICT", "1")
    model = poptorch.inferenceModel(Function(F.binary_cross_entropy))
    assert model(torch.tensor([0.5]), torch.tensor([math.nan])).isnan()


def test_a_message_that_looks_like_a_location_is_kept_whole():
    message = "The weights must be positive (at least one)."

    def checked(x):
        torch._assert_async(x.min() > 0, message)
        return x * 2

    with pytest.raises(tremula.Error) as failure:
        poptorch.inferenceModel(Function(checked))(torch.zeros(2))
    assert failure.value.message == message
    assert failure.value.location == f"{__file__}:{checked.__code__.co_firstlineno + 1}"


RESAMPLINGS = {
    "nearest": lambda x, count: F.interpolate(x, count),
    "nearest-exact": lambda x, count: F.interpolate(x, count, mode="nearest-exact"),
    "linear": lambda x, count: F.interpolate(x, count, mode="linear"),
    "aligned": lambda x, count: F.interpolate(x, count, mode="linear", align_corners=True),
    "average": F.adaptive_avg_pool1d,
}


@pytest.mark.parametrize("name", RESAMPLINGS)
def test_resampling_chooses_the_taps_that_pytorch_does(name):
    # In the last three, float32 rounds a place to the other side of a whole number.
    extents = (
        (1, 5),
        (5, 1),
        (2, 4),
        (9, 18),
        (7, 30),
        (12, 4),
        (13, 6),
        (70, 60),
        (3, 123),
        (4, 242),
    )

    def resample(*lines):
        lines = [x.detach().requires_grad_() for x in lines]
        results = [RESAMPLINGS[name](x, count) for x, (_, count) in zip(lines, extents)]
        gradients = torch.autograd.grad(sum(y.sin().sum() for y in results), lines)
        return [y.detach() for y in results], gradients

    lines, compiled = (
        [torch.randn(1, 2, n) for n, _ in extents],
        tremula.compile(resample, strict=True),
    )
    for _ in range(4):
        torch.testing.assert_close(compiled(*lines), resample(*lines), rtol=1e-4, atol=1e-3)
    assert tremula.inspect(compiled).eager_calls < 4
