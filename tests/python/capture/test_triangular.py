"""Cholesky factors and triangular solves, against LAPACK through eager PyTorch."""

import itertools
import math

import pytest
import torch
from torch.linalg import cholesky, cholesky_ex, solve_triangular
from torch.testing import assert_close

import poptorch
import tremula
from support import Function, infer, options

TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-11}


def positive_definite(*shape, dtype=torch.float64):
    a = torch.randn(*shape, shape[-1], dtype=dtype)
    return a @ a.mT / shape[-1] + torch.eye(shape[-1])


def assert_native_and_right(function, *args):
    model, tolerance = poptorch.inferenceModel(Function(function)), TOLERANCES[args[0].dtype]
    assert_close(model(*args), function(*args), rtol=tolerance, atol=tolerance, equal_nan=True)
    assert tremula.inspect(model).fallback_ops == []


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(7, 1), (2, 3, 5), (32,), (3, 77), (203,)])
def test_factors_solutions_and_their_gradients(shape, dtype):
    def run(*given):
        a, b = (x.clone().requires_grad_() for x in given)
        with torch.enable_grad():
            results = cholesky(a, upper=True), b.cholesky_solve(cholesky(a))
            gradients = torch.autograd.grad(sum(x.sin().sum() for x in results), (a, b))
        return [x.detach() for x in results], gradients

    b = torch.randn(*shape, 37, dtype=dtype)
    assert_native_and_right(run, positive_definite(*shape, dtype=dtype), b)


@pytest.mark.parametrize("stacks", [((), ()), ((), (3,)), ((3,), ()), ((2, 1), (3,))])
def test_each_form_of_a_solve_reads_only_its_triangle(stacks):
    def run(a, b):
        results = []
        for upper, left, unit in itertools.product([False, True], repeat=3):
            is_read = torch.ones(21, 21).triu(int(unit)) > 0
            part, side = a.where(is_read if upper else is_read.T, math.nan), b if left else b.mT
            results.append(solve_triangular(part, side, upper=upper, left=left, unitriangular=unit))
        return results

    b = torch.randn(*stacks[1], 21, 2, dtype=torch.float64)
    assert_native_and_right(run, positive_definite(*stacks[0], 21), b)


def test_a_factor_reads_only_its_triangle():
    a = positive_definite(40).where(torch.ones(40, 40).tril() > 0, math.nan)
    assert_native_and_right(lambda a: (cholesky(a), cholesky(a.T, upper=True)), a)


def test_a_failure_leaves_what_lapack_leaves():
    a = positive_definite(6, 5)
    for n, (i, j, value) in enumerate(
        [(2, 2, -1), (0, 0, 0), (2, 2, math.nan), (3, 1, math.nan), (2, 2, math.inf)]
    ):
        a[n, i, j] = a[n, j, i] = value
    (got, info), wanted = infer(lambda a: tuple(cholesky_ex(a)), a), cholesky_ex(a)
    assert info.tolist() == [3, 1, 3, 4, 0, 0]
    # Beyond the failed row, what is left depends on the LAPACK.
    for x, y, rows in zip(got, wanted.L, [3, 1, 3, 4, 5, 5]):
        assert_close(x[:rows], y[:rows], equal_nan=True)
    assert got[:2].isfinite().all()


def test_a_failure_in_a_late_row_is_named():
    a = positive_definite(100)
    a[70, 70] = -1
    with pytest.raises(poptorch.Error, match="not positive definite, from row 71"):
        infer(cholesky, a)


@pytest.mark.engine_only
def test_a_nan_or_a_zero_reaches_only_the_unknowns_that_depend_on_it():
    a, b = cholesky(positive_definite(3, 70)), torch.randn(3, 70, 20, dtype=torch.float64)
    a[0, 50, 3], a[1, 41, 41], b[2, 9, 17] = math.nan, 0, math.nan
    got = infer(lambda a, b: solve_triangular(a, b, upper=False), a, b)
    assert_close(got.isfinite(), solve_triangular(a, b, upper=False).isfinite())


def test_iterations_that_fold():
    fixed, b = positive_definite(9), torch.randn(4 * 9, 5, dtype=torch.float64)

    def run(b):
        return b.cholesky_solve(cholesky(fixed)) + cholesky(fixed + b @ b.T) @ b

    assert_close(infer(run, b, opts=options(4)), torch.cat([run(x) for x in b.split(9)]))


@pytest.mark.parametrize("upper", [False, True])
def test_a_complex_solve_takes_the_conjugate(upper):
    a, b = torch.randn(2, 4, 4, dtype=torch.complex64)
    factor = cholesky(a @ a.mH + torch.eye(4), upper=upper)

    def run(*parts):
        return torch.view_as_real(torch.cholesky_solve(*map(torch.view_as_complex, parts), upper))

    parts = [torch.view_as_real(x.resolve_conj().contiguous()) for x in (b, factor)]
    assert_close(infer(run, *parts), run(*parts))
