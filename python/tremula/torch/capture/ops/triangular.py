"""Cholesky's factorisation and triangular solves, which are routines of the engine."""

import math
from typing import Any

import torch
from torch import Tensor

from tremula.core.values import Value, where
from tremula.torch.capture.ops.decompositions import decomposes
from tremula.torch.capture.ops.registry import Call, lowers
from tremula.torch.capture.ops.traps import check_factorisation

# Beyond this, LAPACK's blocking and threads win back the cost of calling it.
_MAX_ROWS = 512


def _is_native(a: Value) -> bool:
    return a.dtype in (torch.float32, torch.float64) and a.shape[-1] <= _MAX_ROWS


def _transposed(x: Value) -> Value:
    return x.move_axis(-1, -2)


def _is_diagonal(a: Value) -> Value:
    rows, columns = (a.graph.positions(a.shape[-2:], axis, torch.int32) for axis in (0, 1))
    return rows.eq(columns)


@lowers("linalg_solve_triangular")
def solve_triangular(
    call: Call, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if not _is_native(a) or a.dtype != b.dtype:
        return NotImplemented
    b = b.broadcast_to(call.shape)
    if unitriangular:
        a = where(_is_diagonal(a), 1, a)
    if left:
        return _solved(a, b, upper)
    return _transposed(_solved(_transposed(a), _transposed(b), not upper))


def _solved(a: Value, b: Value, upper: bool) -> Value:
    if b.rank > 2 and math.prod(a.shape[:-2]) == 1:  # then all columns are one right side
        columns = b.move_axis(-2, 0)
        x = a.reshape(a.shape[-2:]).solve_triangular(columns.reshape([a.shape[-1], -1]), upper)
        return x.reshape(columns.shape).move_axis(0, -2)
    return a.broadcast_to((*b.shape[:-2], *a.shape[-2:])).solve_triangular(b, upper)


@lowers("linalg_cholesky_ex")
def cholesky(call: Call, a: Value, upper: bool = False, check_errors: bool = False) -> Any:
    if not _is_native(a):
        return NotImplemented
    factor = (a if upper else _transposed(a)).cholesky()
    rows = call.graph.arange(a.shape[-1], torch.int32)
    diagonal = factor.gather(-1, rows.unsqueeze(1).broadcast_to(factor.with_extent(-1, 1)))
    has_failed = ~(diagonal.reshape(a.shape[:-1]) > 0)
    # LAPACK's `info` counts from 1, and is 0 for no failure.
    info = where(has_failed.reduce("max", [-1]), has_failed.reduce("argmax", [-1]) + 1, 0)
    if check_errors:
        check_factorisation(call, info, "linalg.cholesky_ex", a.rank == 2)
    return [factor if upper else _transposed(factor), info]


@decomposes("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@decomposes("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    halfway = torch.linalg.solve_triangular(lower, b, upper=False)
    return torch.linalg.solve_triangular(lower.mH, halfway, upper=True)


@decomposes("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    if factor.is_complex():
        return NotImplemented
    return cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)
