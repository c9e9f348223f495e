"""An operator's program from a few close sizes equals PyTorch at distant ones, or steps aside."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import tremula

# All have the same quotient by 16, and are on one side of 30 and of 50.
CLOSE = 37, 42, 46, 35, 44, 39, 40, 43, 41, 45
UNSEEN = 38, 47, 36
DISTANT = 1, 0, 2, 70, 9, 64


def image(x):
    return x[None, None]


def line(x):
    return x.T[None]


def written(x):
    y, mask = x.clone(), x[:, 0] > -1
    y[mask] = x[mask].sin()
    y[1:, 1] = x[:-1, 0]
    return y.masked_scatter(mask[:, None], x)


def distinct(x):
    labels = (x.detach()[:, 0] * 9).abs().long()
    values, inverse, counts = labels.unique(return_inverse=True, return_counts=True)
    means = x.new_zeros(len(values), 4).index_add(0, inverse, x) / counts[:, None]
    return means, labels.bincount(), x.repeat_interleave(labels % 3, 0)


def triangular(x):
    factor = torch.linalg.cholesky(x @ x.T + torch.eye(len(x)))
    few = torch.linalg.cholesky(x[:, :, None] * x[:, None] + torch.eye(4))
    return factor, x.cholesky_solve(factor), torch.linalg.solve_triangular(few[0], x.T, upper=False)


# Each gets a matrix with four columns, and gives several results.
CASES = {
    "moments": lambda x: (x.mean(0), x.var(0), x.std(), F.mse_loss(x, x.cos()), x / len(x)),
    "softmax": lambda x: (x.softmax(0), x.logsumexp(0), x.logcumsumexp(0), x.cumsum(0)),
    "extremes": lambda x: (x.amax(0), *x.max(0), x.argmax(), x.cummax(0)[0]),
    "order": lambda x: (*x.sort(0), x.topk(min(len(x), 50), 0)[0], x.median(), x.quantile(0.3)),
    "searches": lambda x: (torch.searchsorted(x[:, 0].sort()[0], x.detach()), x + 1),
    "moves": lambda x: (x.flip(0), x.roll(1, 0), x[::2], torch.cat([x[1:], x])),
    "squares": lambda x: ((x @ x.T).tril(), (x @ x.T).fill_diagonal_(0), x[:, 0].diag()),
    "triangular systems": triangular,
    "spacing": lambda x: (x[:, 0] * torch.linspace(1, 2, len(x), dtype=x.dtype),),
    "an inferred extent": lambda x: (x.view(len(x), -1),),
    "batch norm": lambda x: (F.batch_norm(x, None, None, training=True),),
    "convolution": lambda x: (F.conv1d(line(x), x.new_ones(2, 4, 3), stride=16),),
    "pools": lambda x: (F.max_pool2d(image(x), 2), F.avg_pool1d(line(x), 2, ceil_mode=True)),
    "global pools": lambda x: (F.max_pool1d(line(x), len(x)), F.adaptive_max_pool2d(image(x), 1)),
    "adaptive pools": lambda x: (F.adaptive_avg_pool1d(x.T, 12), F.adaptive_max_pool1d(x.T, 12)),
    "upsampling": lambda x: (
        F.interpolate(image(x), scale_factor=2),
        F.interpolate(line(x), scale_factor=2, mode="linear", align_corners=True),
        F.interpolate(F.avg_pool1d(line(x), 2, ceil_mode=True), len(x), mode="linear"),
    ),
    "a scale": lambda x: (
        F.interpolate(line(x), scale_factor=1 / 16, recompute_scale_factor=True),
    ),
    "edges": lambda x: [F.pad(x.T, (2, 1), mode) for mode in ("reflect", "replicate")],
    "wrapping": lambda x: (F.pad(x.T, (30, 1), "circular"),),
    "patches": lambda x: (F.unfold(image(x), 2, stride=16),),
    "frames": lambda x: (x.T.stft(4, 16, window=x.new_ones(4), return_complex=True).abs(),),
    "a wide diagonal": lambda x: (x[:, :1].repeat(1, 50).fill_diagonal_(0),),
    "masks": lambda x: (written(x), x[x > 0], *torch.where(x > 0)),
    "distinct values": distinct,
}
# The others get their rows through a mask, where a program also serves none and one.
OF_AN_ARGUMENT = (
    *("order", "pools", "a scale", "patches", "frames", "a wide diagonal", "masks"),
    "triangular systems",
)
ROWS = 80  # among which a mask selects


def outcome(function, *args):
    try:
        return function(*args)
    except tremula.Error:
        raise
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        return type(error)


@pytest.mark.parametrize("name", CASES)
def test_an_operator_follows_a_size(name):
    def step(x, *mask):
        x = x.detach().requires_grad_()
        results = CASES[name](x[mask])
        total = sum(y.sin().sum() for y in results if y.requires_grad)
        return [y.detach() for y in results], torch.autograd.grad(total, x)

    def compare(sizes):
        for n in sizes:
            args = (torch.randn(n if name in OF_AN_ARGUMENT else ROWS, 4, dtype=torch.float64),)
            args += () if name in OF_AN_ARGUMENT else (torch.randperm(ROWS) < n,)
            got, wanted = outcome(compiled, *args), outcome(step, *args)
            if isinstance(got, type) or isinstance(wanted, type):
                assert got is wanted, n
            else:
                assert_close(got, wanted, equal_nan=True, msg=lambda text, n=n: f"{n}: {text}")

    compiled = tremula.compile(step, strict=True)
    compare(CLOSE)
    eager_calls = tremula.inspect(compiled).eager_calls
    compare(UNSEEN)
    facts = tremula.inspect(compiled)
    assert facts.eager_calls == eager_calls and facts.fallback_ops == []
    compare(DISTANT)
