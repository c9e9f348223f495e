"""Convolutions that are wide enough for Winograd's algorithm, and values that are not finite."""

import copy
import itertools
from functools import partial
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
import tremula
from support import Function, WithLoss


class LearnedInput(nn.Module):
    """So that the gradient of the convolution's input shows in a weight."""

    def __init__(self, layer, shape):
        super().__init__()
        self.layer, self.offset = layer, nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return self.layer(x + self.offset)


def one_step(model, x, y):
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    output, _ = trainer(x, y)
    return [output, *model.parameters()], tremula.inspect(trainer).kernels


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(64, 64, 3, padding=1), (8, 64, 16, 16)),
        (lambda: nn.Conv2d(70, 90, 3), (5, 70, 21, 17)),
        (lambda: nn.Conv2d(160, 144, (5, 1), padding=(3, 0)), (6, 160, 19, 14)),
        (lambda: nn.Conv2d(96, 96, (2, 3), padding=(0, 2)), (6, 96, 15, 18)),
        (lambda: nn.Conv2d(128, 192, 3, padding=1, groups=2), (4, 128, 18, 18)),
        (lambda: nn.Conv2d(96, 96, 3, stride=(2, 1), padding=1), (6, 96, 17, 22)),
        (lambda: nn.Conv1d(128, 96, 3, padding=1), (8, 128, 101)),
        (lambda: nn.Conv3d(64, 64, 3, padding=1), (2, 64, 7, 9, 10)),
        (lambda: nn.ConvTranspose2d(80, 64, 3), (6, 80, 15, 15)),
    ],
)
def test_values_and_gradients(make, shape, monkeypatch):
    model = WithLoss(LearnedInput(make(), shape), lambda a, b: poptorch.identity_loss(a * b, "sum"))
    exact, direct, x = copy.deepcopy(model).double(), copy.deepcopy(model), torch.randn(shape)
    output = exact.net(x.double())
    y = torch.randn(output.shape)
    gradients = torch.autograd.grad(output, list(exact.parameters()), y.double())
    expected = [output, *(p - gradient for p, gradient in zip(exact.parameters(), gradients))]

    results, kernels = one_step(model, x, y)
    for got, want in zip(results, expected, strict=True):
        assert_close(got.double(), want, rtol=0, atol=2e-5 * want.abs().max().item())
    monkeypatch.setenv("TREMULA_DIRECT_CONVOLUTIONS", "1")
    assert one_step(direct, x, y)[1] < kernels


def with_gradients(convolve):
    def run(x, weight, gradient):
        with torch.enable_grad():
            x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
            y = convolve(x, weight)
            return [y.detach(), *torch.autograd.grad(y, (x, weight), gradient)]

    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_rounded_once(dtype, monkeypatch):
    monkeypatch.setenv("TREMULA_DOTS", "none")
    run = with_gradients(partial(F.conv2d, padding=1))
    shapes = (8, 64, 16, 16), (64, 64, 3, 3), (8, 64, 16, 16)
    given = [torch.randn(shape).to(dtype) for shape in shapes]
    given[0][1, 2, 5, 5] = nan
    fast, direct = (poptorch.inferenceModel(Function(run)) for _ in range(2))
    for got, want in zip(fast(*given), run(*(x.double() for x in given)), strict=True):
        assert got.dtype == dtype
        assert_close(got.double(), want, rtol=torch.finfo(dtype).eps / 2, atol=3e-3, equal_nan=True)
    monkeypatch.setenv("TREMULA_DIRECT_CONVOLUTIONS", "1")
    direct(*given)
    assert tremula.inspect(direct).kernels < tremula.inspect(fast).kernels


@pytest.mark.parametrize(
    ("convolve", "image", "filters"),
    [
        (partial(F.conv2d, padding=1), (4, 64, 18, 16), (64, 64, 3, 3)),
        (partial(F.conv1d, padding=1), (8, 128, 101), (96, 128, 3)),
        (F.conv_transpose2d, (6, 80, 15, 15), (80, 64, 3, 3)),
        # These are padded in memory instead.
        (partial(F.conv2d, padding=1), (2, 3, 30, 30), (16, 3, 3, 3)),
        (partial(F.conv2d, padding=2, stride=2), (2, 5, 21, 21), (7, 5, 5, 5)),
        (partial(F.conv2d, padding=1, groups=32), (2, 32, 16, 16), (32, 1, 3, 3)),
    ],
)
def test_a_bad_value_reaches_only_the_results_that_it_is_a_term_of(convolve, image, filters):
    run = with_gradients(convolve)
    clean = [torch.rand(image) - 0.5, torch.rand(filters) - 0.5]
    clean.append(torch.rand(convolve(*clean).shape) - 0.5)
    executor = poptorch.inferenceModel(Function(run))
    plain = run(*clean)
    for k, share in itertools.product(range(3), (0, 0.43)):
        # Some of eager's kernels multiply the padding in, so it only gives the element's factors.
        chosen = torch.zeros_like(clean[k])
        chosen.view(-1)[int(share * chosen.numel())] = 1
        factors = run(*clean[:k], chosen, *clean[k + 1 :])
        factors[(k + 1) % 3].zero_()  # this result does not depend on that tensor
        for bad in nan, inf, -inf:
            got = executor(*clean[:k], clean[k].masked_fill(chosen == 1, bad), *clean[k + 1 :])
            wanted = [y.where(factor == 0, factor * bad) for y, factor in zip(plain, factors)]
            assert_close(got, wanted, rtol=0, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("wrap", [tremula.compile, poptorch.inferenceModel])
@pytest.mark.parametrize("bad", [nan, inf, 3e38])
def test_a_bad_pixel_stays_within_the_filter_through_a_fused_activation(wrap, bad):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()).requires_grad_(False)
    x = torch.randn(8, 64, 16, 16)
    x[1, 2, 5, 5] = bad  # the transforms of the finite one overflow
    wrapped = wrap(copy.deepcopy(model))
    for _ in range(4):
        assert_close(wrapped(x), model(x), rtol=1e-4, atol=1e-4, equal_nan=True)
