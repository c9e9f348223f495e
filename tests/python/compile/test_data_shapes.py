"""Operators whose results' shapes depend on data, at the recorded counts and at others."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import tremula

NAN = math.nan


def written(x, index, values, accumulate=False):
    x = x.clone()
    if accumulate:
        return x.index_put_(index, values, accumulate=True)
    x[index] = values
    return x


def masks(x, m):
    """`x` is [6, 6, 3], and `m` has six flags."""
    grid, rows, ends = m[:, None] & m.flip(0), torch.tensor([[2], [0]]), torch.tensor([-1])
    every = slice(None)
    return [
        *(x[m], x[:, m], x[grid], x[grid, ends], x[m, m.flip(0)], x[m, :, ends], x[rows, m]),
        *(x[:, :0][m], torch.view_as_real(torch.complex(x, -x)[m])),
        written(x, m, x[m].sin()),
        written(x, m, x[0]),
        written(x, (every, m), x[:, :1] * 2),
        written(x, grid, x[grid].cos()),
        written(x, (m,), x[0, 0], accumulate=True),
        written(x, (grid,), x[grid], accumulate=True),
        written(x, (m, m.flip(0)), x[0, 0]),
        written(x, (m, every, ends), x[m, :, 0]),
        written(x, (rows, m), x[1, 1], accumulate=True),
        *(m.nonzero(), x.mul(grid[..., None]).argwhere(), *torch.where(grid), m[0].nonzero()),
        x.masked_select(m[:, None]),
        x.masked_scatter(grid[..., None], x.flip(0)),
    ]


@pytest.mark.parametrize("hits", [0, 1, 4])
def test_masks_are_compiled_with_their_gradients(hits):
    def step(x, m):
        results = masks(x := x.detach().requires_grad_(), m)
        terms = [y.sin().sum() * k for k, y in enumerate(results, 1) if y.requires_grad]
        return [y.detach() for y in results], torch.autograd.grad(sum(terms), x)

    def arguments(count):
        others = torch.randperm(5) < count
        return torch.randn(6, 6, 3, dtype=torch.float64), F.pad(others, (1, 0))

    compiled = tremula.compile(step, strict=True)
    for _ in range(6):
        assert_close(compiled(*(given := arguments(hits))), step(*given))
    facts = tremula.inspect(compiled)
    assert facts.eager_calls <= 3 and facts.fallback_ops == []
    assert_close(compiled(*(given := arguments(hits + 1))), step(*given))


ROWS = [[[1, 2], [0, 3], [1, 2], [1, 2], [1, 0]], [[4, 4], [4, 4], [0, 1], [0, 0], [4, 4]]]
FULL = {"return_inverse": True, "return_counts": True}
WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 4.0])
FLAGS = [[True, False, True, False], [False, True, True, False]]
MORE_FLAGS = [[True, True, True, False]]

# A function, values with equal counts, values with other counts, and those that PyTorch refuses.
CASES = {
    "unique": (
        lambda x: (x.unique(**FULL), x.unique(sorted=False), x.half().unique(return_counts=True)),
        [[[2, NAN, 2], [-1, NAN, 0.5]], [[0.0, 1, 2], [3, 3, -math.inf]]],
        [[[1.0, 1, 1], [1, 1, 1]]],
        [],
    ),
    "unique flags": (lambda x: x.unique(**FULL), FLAGS, [[True] * 4], []),
    "runs": (
        lambda x: x.unique_consecutive(**FULL),
        [[0, 0, NAN, NAN, 0], [1.0, 2, 2, 1, 3]],
        [[0.0] * 5],
        [],
    ),
    "unique slices": (
        lambda x: (
            x.unique(dim=0, **FULL),
            x.T.unique(dim=-1),
            x.unique_consecutive(dim=0, **FULL),
        ),
        ROWS,
        [[[0, 0]] * 5],
        [],
    ),
    "bins": (
        lambda x: (x.bincount(), x.bincount(WEIGHTS, 6), x.int().bincount(WEIGHTS.double(), 2)),
        [[0, 3, 3, 1], [3, 2, 2, 2]],
        [[0, 0, 0, 7], [0, 0, 0, 1]],
        [[3, -1, 0, 0]],
    ),
    "repeats": (
        lambda x: (WEIGHTS.repeat_interleave(x), torch.repeat_interleave(x.int())),
        [[0, 2, 0, 3], [4, 1, 0, 0]],
        [[1, 1, 1, 1], [0, 0, 0, 0]],
        [[3, -1, 3, 0]],
    ),
    "no repeats": (WEIGHTS.repeat_interleave, [[0, 0, 0, 0]], [[0, 1, 0, 0]], [[1, -1, 0, 0]]),
    "classes": (
        F.one_hot,
        [[[0, 3], [1, 1]], [[3, 2], [2, 3]]],
        [[[0, 1], [1, 1]]],
        [[[3, -1]] * 2],
    ),
    "values for a mask": (lambda m: written(WEIGHTS, m, WEIGHTS[:2]), FLAGS, [], MORE_FLAGS),
    "a mask's source": (
        lambda m: WEIGHTS.masked_scatter(m, WEIGHTS[2:]),
        [*FLAGS, [False] * 4],
        [],
        MORE_FLAGS,
    ),
    "a mask and indices": (
        lambda m: WEIGHTS.outer(WEIGHTS + 1)[m, torch.tensor([3, 0])],
        [*FLAGS, [False, False, True, False]],
        [],
        MORE_FLAGS,
    ),
    "no count": (
        lambda m: written(torch.eye(4), (m, m.roll(1)), 5.0),
        [*FLAGS, *MORE_FLAGS, [False] * 4, [False, False, True, False]],
        [],
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_program_serves_just_the_counts_that_it_can(name):
    function, alike, others, refused = CASES[name]
    compiled = tremula.compile(lambda x: function(x), strict=True)

    def compare(values):
        for x in map(torch.tensor, values):
            assert_close(compiled(x), function(x), equal_nan=True)

    compare(alike[:1] * 4)
    eager_calls = tremula.inspect(compiled).eager_calls
    compare(alike)
    assert tremula.inspect(compiled).eager_calls == eager_calls
    assert tremula.inspect(compiled).fallback_ops == []
    for x in map(torch.tensor, refused):
        with pytest.raises((RuntimeError, IndexError)) as wanted:
            function(x)
        with pytest.raises(wanted.type):
            compiled(x)
    compare(others)
