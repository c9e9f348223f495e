"""Operators on complex tensors, in terms of their real and imaginary parts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula.torch import private
from tremula.torch.capture.ops.registry import Function, table_entry
from tremula.torch.private import OpOverload, pytree

Parts = tuple[Tensor, Tensor]

_FORMS: dict[str, Callable[..., Any]] = {}


def _in_parts(*names: str) -> Callable[[Function], Function]:
    """Registers a function of the operator and its arguments. It may return NotImplemented."""

    def register(function: Function) -> Function:
        _FORMS.update(dict.fromkeys(names, function))
        return function

    return register


@functools.cache
def find_complex_form(op: OpOverload) -> Callable[..., Any] | None:
    """Other in-place operators come back here by way of their functional forms."""
    is_direct = op is torch.ops.aten.copy_.default or not private.schema(op).is_mutable
    return table_entry(_FORMS, op) if is_direct else None


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _parts(x: Any) -> Parts:
    """Those of a number are numbers."""
    if not isinstance(x, Tensor):
        return x.real, x.imag
    if not x.is_complex():
        return x, torch.zeros_like(x)
    both = torch.view_as_real(x)
    return both[..., 0], both[..., 1]


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@_in_parts(
    *("neg", "sum", "mean", "cumsum", "cat", "stack", "flip", "roll", "repeat", "tril", "triu"),
    *("slice_backward", "select_backward", "index", "index_select", "gather", "embedding"),
    *("index_put", "_index_put_impl", "index_copy", "scatter_add", "scatter.src", "where.self"),
    *("masked_scatter", "masked_scatter_backward"),
)
def _linear(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """It treats both parts alike."""

    def part(k: int) -> Tensor:
        def select(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_complex:
                return x.to_real()
            is_data = isinstance(x, Tensor) and (x.is_complex() or x.is_floating_point())
            return _parts(x)[k] if is_data else x

        own_args, own_kwargs = pytree.tree_map(select, (args, kwargs))
        return op(*own_args, **own_kwargs)

    given = pytree.tree_leaves((args[0], args[1:3] if "where" in op.name() else ()))
    data = [x for x in given[1 if "where" in op.name() else 0 :] if isinstance(x, Tensor)]
    dtype = kwargs.get("dtype")
    if (dtype and not dtype.is_complex) or not all(
        x.is_complex() or x.is_floating_point() for x in data
    ):
        return NotImplemented
    return _joined(part(0), part(1))


@_in_parts("constant_pad_nd", "fill", "masked_fill", "full", "full_like", "new_full")
def _with_value(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Its last argument is a number to put in."""
    if op is torch.ops.aten.constant_pad_nd.default and len(args) == 2:
        args = (*args, 0)
    source = args[0].dtype if isinstance(args[0], Tensor) else torch.complex64
    if not (dtype := kwargs.get("dtype") or source).is_complex:
        return NotImplemented
    options = kwargs | {"dtype": dtype.to_real()} if "full" in op.name() else kwargs
    firsts = _parts(args[0]) if isinstance(args[0], Tensor) else (args[0], args[0])
    real, imaginary = (op(x, *args[1:-1], v, **options) for x, v in zip(firsts, _parts(args[-1])))
    return _joined(real, imaginary)


@_in_parts("ones", "ones_like", "new_ones")
def _ones(op: OpOverload, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    dtype = dtype or args[0].dtype
    first = _parts(args[0])[0] if isinstance(args[0], Tensor) else args[0]
    return op(first, *args[1:], dtype=dtype.to_real(), **kwargs).to(dtype)


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    real, imaginary = _parts(x)
    if dtype == torch.bool:
        return (real != 0) | (imaginary != 0)
    if not dtype.is_complex:
        return real.to(dtype)
    return _joined(real.to(dtype.to_real()), imaginary.to(dtype.to_real()))


@_in_parts("_to_copy")
def _to_copy(op: OpOverload, x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _converted(x, dtype or x.dtype)


@_in_parts("copy")
def _copy(op: OpOverload, target: Tensor, x: Tensor, non_blocking: bool = False) -> Tensor:
    return _converted(x, target.dtype).expand(target.shape)


@_in_parts("complex")
def _complex(op: OpOverload, real: Tensor, imaginary: Tensor) -> Tensor:
    return _joined(real, imaginary)


@_in_parts("polar")
def _polar(op: OpOverload, size: Tensor, angle: Tensor) -> Tensor:
    return _joined(size * angle.cos(), size * angle.sin())


@_in_parts("_conj", "conj_physical", "_conj_physical")
def _conjugate(op: OpOverload, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.full((), x.conjugate(), dtype=torch.complex128)
    real, imaginary = _parts(x)
    return _joined(real, -imaginary)


def _promoted(*operands: Any) -> list[Any]:
    """Tensors get the precision of the result, and stay real if they are."""
    dtype = torch.result_type(*operands)
    return [
        x.to(dtype if x.is_complex() else dtype.to_real()) if isinstance(x, Tensor) else x
        for x in operands
    ]


@_in_parts("add", "sub", "rsub")
def _add(op: OpOverload, x: Any, y: Any, alpha: complex = 1) -> Tensor:
    x, y = _promoted(y, x) if "rsub" in op.name() else _promoted(x, y)
    factor = alpha if "add" in op.name() else -alpha
    (a, b), (c, d) = _parts(x), _parts(y if factor == 1 else y * factor)
    return _joined(a + c, b + d)


@_in_parts("mul", "mm", "bmm", "mv", "dot")
def _product(op: OpOverload, x: Any, y: Any) -> Tensor:
    times = torch.mul if "mul" in op.name() else op
    x, y = _promoted(x, y)
    (a, b), (c, d) = _parts(x), _parts(y)
    if not _is_complex(y):
        return _joined(times(a, c), times(b, c))
    if not _is_complex(x):
        return _joined(times(a, c), times(a, d))
    return _joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


@_in_parts("addmm", "baddbmm")
def _add_product(
    op: OpOverload, bias: Tensor, x: Tensor, y: Tensor, beta: complex = 1, alpha: complex = 1
) -> Tensor:
    return x @ y * alpha + bias * beta if beta else x @ y * alpha


@_in_parts("div.Tensor", "div.Scalar")
def _quotient(op: OpOverload, x: Any, y: Any) -> Tensor:
    x, y = _promoted(x, y)
    if not isinstance(y, Tensor) and isinstance(y, complex):
        y = torch.full((), y, dtype=x.dtype.to_complex())
    (a, b), (c, d) = _parts(x), _parts(y)
    if not _is_complex(y):
        return _joined(a / c, b / c)
    # Scaled, so that the divisor's square neither overflows nor vanishes.
    scale = torch.maximum(c.abs(), d.abs())
    is_zero = scale == 0
    c, d = torch.where(is_zero, 1, c / scale), torch.where(is_zero, 0, d / scale)
    divisor = (c * c + d * d) * scale
    return _joined((a * c + b * d) / divisor, (b * c - a * d) / divisor)


@_in_parts("reciprocal")
def _reciprocal(op: OpOverload, x: Tensor) -> Tensor:
    return torch.ones_like(x) / x


@_in_parts("pow.Tensor_Scalar")
def _power(op: OpOverload, x: Tensor, exponent: Any) -> Any:
    if not x.is_complex() or exponent not in (1, 2, 3):
        return NotImplemented
    return functools.reduce(torch.mul, [x] * int(exponent.real))


@_in_parts("abs")
def _size(op: OpOverload, x: Tensor) -> Tensor:
    return torch.hypot(*_parts(x))


@_in_parts("angle")
def _angle(op: OpOverload, x: Tensor) -> Tensor:
    real, imaginary = _parts(x)
    return torch.atan2(imaginary, real)


@_in_parts("sgn")
def _direction(op: OpOverload, x: Tensor) -> Tensor:
    size = x.abs()
    return x / torch.where(size == 0, 1, size)


@_in_parts("exp")
def _exp(op: OpOverload, x: Tensor) -> Tensor:
    real, angle = _parts(x)
    size = real.exp()
    return _joined(size * angle.cos(), torch.where(angle == 0, angle, size * angle.sin()))


@_in_parts("log")
def _log(op: OpOverload, x: Tensor) -> Tensor:
    return _joined(x.abs().log(), x.angle())


@_in_parts("eq", "ne")
def _equal(op: OpOverload, x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = map(_parts, _promoted(x, y))
    return (a == c) & (b == d) if "eq" in op.name() else (a != c) | (b != d)


@_in_parts("linalg_vector_norm")
def _norm(op: OpOverload, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    return op(x.to(dtype or x.dtype).abs(), *args)
