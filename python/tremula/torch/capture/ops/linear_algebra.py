"""LU factorisations of small matrices, as loops over their rows, and what follows from them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from tremula.torch.capture.control import Tensors, scan
from tremula.torch.capture.ops.decompositions import decomposes
from tremula.torch.private import concrete

# Beyond this, LAPACK's blocking wins back the cost of calling it.
_MAX_SIDE = 64


def _if_small(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @decomposes(*names)
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if args[0].is_complex() or not 0 < max(args[0].shape[-2:]) <= _MAX_SIDE:
                return NotImplemented
            return function(*args, **kwargs) if args[0].numel() else NotImplemented

        return function

    return register


def _row(matrix: Tensor, chosen: Tensor) -> Tensor:
    return matrix.where(chosen[..., None], 0).sum(-2)


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-2], dtype=like.dtype).expand(*like.shape[:-1], -1)


def _first_true(flags: Tensor) -> Tensor:
    """Counted from 1, or 0 for none: LAPACK's `info`."""
    return ((flags.int().argmax(-1) + 1) * flags.any(-1)).int()


def _swap_rows(matrix: Tensor, first: Tensor, second: Tensor) -> Tensor:
    places = torch.arange(matrix.shape[-2])
    a, b = places == first, places == second[..., None]
    return _row(matrix, b)[..., None, :].where(
        a[..., None], _row(matrix, a)[..., None, :].where(b[..., None], matrix)
    )


@_if_small("linalg_lu_factor_ex")
def lu_factor(a: Tensor, pivot: bool = True, check_errors: bool = False) -> Any:
    rows, columns = (torch.arange(n) for n in a.shape[-2:])

    def eliminate(carried: Tensors, iteration: Tensors) -> tuple[Tensors, Tensors]:
        (lu,), (k,) = carried, iteration
        largest = _row(lu.mT, columns == k).abs().where(rows >= k, -1).argmax(-1)
        lu = _swap_rows(lu, k, largest)
        top, column = _row(lu, rows == k), _row(lu.mT, columns == k)
        corner = _row(column[..., None], rows == k)
        factors = (column / corner.where(corner != 0, 1))[..., None]
        below = factors.where(
            columns == k, (lu - factors * top[..., None, :]).where(columns > k, lu)
        )
        return [below.where(rows[:, None] > k, lu)], [largest + 1]

    if not pivot:
        return NotImplemented
    (lu,), (pivots,) = scan(eliminate, [a], [rows[: len(columns)]])
    info = _first_true(_diagonal(lu) == 0)
    if check_errors:
        torch.ops.aten._linalg_check_errors(info, "linalg.lu_factor_ex", is_matrix=True)
    return lu, pivots.movedim(0, -1), info


def _permuted(matrix: Tensor, pivots: Tensor, undo: bool = False) -> Tensor:
    matrix = matrix.expand(*torch.broadcast_shapes(matrix.shape[:-2], pivots.shape[:-1]), -1, -1)
    swaps = [torch.arange(pivots.shape[-1]), pivots.movedim(-1, 0) - 1]
    return scan(lambda now, swap: ([_swap_rows(*now, *swap)], []), [matrix], swaps, undo)[0][0]


@_if_small("lu_unpack")
def lu_unpack(
    lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Any:
    rank = min(lu.shape[-2:])
    lower = (lu.tril(-1)[..., :rank] + _identity(lu)[..., :rank]) if unpack_data else None
    upper = lu.triu()[..., :rank, :] if unpack_data else None
    return _permuted(_identity(lu), pivots).mT if unpack_pivots else None, lower, upper


@_if_small("linalg_lu")
def lu(a: Tensor, pivot: bool = True) -> Any:
    return lu_unpack(*lu_factor(a)[:2]) if pivot else NotImplemented


@_if_small("linalg_lu_solve")
def lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, True, not adjoint).mT
    if adjoint:
        halfway = solve_triangular(lu.mT, b, upper=False)
        x = solve_triangular(lu.mT, halfway, upper=True, unitriangular=True)
        return _permuted(x, pivots, undo=True)
    halfway = solve_triangular(lu, _permuted(b, pivots), upper=False, unitriangular=True)
    return solve_triangular(lu, halfway, upper=True)


@functools.cache
def _solve_factors_the_transpose() -> bool:
    """Of a contiguous matrix. Older releases of PyTorch do, and their gradient relies on it."""
    with concrete():
        upper = torch.tensor([[2.0, 1.0], [0.0, 2.0]], device="cpu")
        return bool(torch.ops.aten._linalg_solve_ex(upper, upper)[1][0, 1] == 0)


@_if_small("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    transposes = a.is_contiguous() and _solve_factors_the_transpose()
    lu, pivots, info = lu_factor(a.mT if transposes else a, True, check_errors)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    x = lu_solve(lu, pivots, b[..., None] if is_vector else b, left, transposes)
    return x, lu, pivots, info


@_if_small("linalg_inv_ex")
def inverse(a: Tensor, check_errors: bool = False) -> Any:
    lu, pivots, info = lu_factor(a, True, check_errors)
    return lu_solve(lu, pivots, _identity(a)), info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # PyTorch factors the transpose where that saves a copy, and its gradient formula relies on it.
    lu, pivots, _ = lu_factor(a.mT if a.is_contiguous() else a)
    return _diagonal(lu).where(pivots == torch.arange(a.shape[-1]) + 1, -_diagonal(lu)), lu, pivots


@_if_small("_linalg_det")
def determinant(a: Tensor) -> Any:
    diagonal, *factors = _signed_diagonal(a)
    return diagonal.prod(-1), *factors


@_if_small("_linalg_slogdet")
def log_determinant(a: Tensor) -> Any:
    diagonal, *factors = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factors
