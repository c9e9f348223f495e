"""Lets a number that is data meet a tensor as a Python scalar would."""

import functools
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.effects.arithmetic import ARITHMETIC, COMPARISONS
from tremula.torch.effects.numbers import Numbers, is_number, number_of, plain

Tensor = torch.Tensor

_DIVISIONS = {"truediv", "itruediv", "div", "idiv", "true_divide", "divide"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
_FILLS = {"fill", "masked_fill"}
# They raise if the tensor's type cannot hold the number.
_RANGE_CHECKED = {*_CLAMPS, *_FILLS, "where"}
# These take a tensor wherever they take a number.
_TAKE_TENSORS = {
    *(prefix + name for name in ARITHMETIC for prefix in ("", "r", "i")),
    *(*COMPARISONS, *_DIVISIONS, *_RANGE_CHECKED),
    *("rdiv", "multiply", "subtract", "remainder", "lerp"),
}
FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def _result_type(first: Tensor, second: Any) -> torch.dtype:
    """PyTorch's is an operator, which takes long under a dispatch mode."""
    if type(second) in (int, float) and first.is_floating_point():
        return first.dtype
    with private.unrecorded():
        return torch.result_type(first, second)


@functools.cache
def _promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return torch.promote_types(first, second)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


def with_factor_applied(function: Any, args: Any, kwargs: dict[str, Any], factor: str) -> Any:
    """NotImplemented for integers, whose factors PyTorch checks."""
    first, scaled, *rest = args
    if not isinstance(first, Tensor) or "out" in kwargs:
        return NotImplemented
    dtype = _result_type(first, plain(scaled))
    for other in rest:
        dtype = _promoted(dtype, _result_type(first, other))
    if not (dtype.is_floating_point or dtype.is_complex):
        return NotImplemented
    if isinstance(scaled, Tensor):  # PyTorch scales it in a wide type too
        scaled = scaled.to(_promoted(dtype, torch.float32))
    others = {key: x for key, x in kwargs.items() if key != factor}
    result = function(first, scaled * kwargs[factor], *rest, **others)
    return result if result is first else result.to(dtype)


def with_tensors(numbers: Numbers, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls it with tensors for the stand-ins among its arguments, or gives NotImplemented."""
    name = name_of(function)
    # A checkpoint may run this again with the real number. And with a tensor for their factor,
    # `lerp` and `alpha` would save it, and so allow only one backward pass.
    scaled = args if name == "lerp" else args[1:] if "alpha" in kwargs else ()
    if not numbers.sees_backward and (private.saves_through_hooks() or _needs_gradient(scaled)):
        return NotImplemented
    if is_number(kwargs.get(FACTORS.get(name, ""))) and len(args) > 1:
        return with_factor_applied(function, args, kwargs, FACTORS[name])
    if "out" in kwargs or "alpha" in kwargs or kwargs.get("requires_grad"):
        return NotImplemented
    if name in ("full", "full_like", "new_full") and args and is_number(args[-1]):
        numbers.settle_type(number_of(args[-1]))
        return function(*args[:-1], plain(args[-1]), **kwargs).fill_(args[-1])
    given = (*args, *kwargs.values())
    tensors = [x for x in given if not is_number(x) and isinstance(x, Tensor)]
    if name not in _TAKE_TENSORS or not tensors:
        return NotImplemented
    like = tensors[0] if name in _FILLS else _deciding(tensors[name == "where" :] or tensors)
    is_real = like.is_floating_point() or like.is_complex()
    if ("pow" in name and not is_real) or (is_real and like.itemsize < 4 and not like.dim()):
        return NotImplemented  # their forms for scalars follow other rules
    scalars = list(filter(is_number, given))
    for scalar in scalars if not is_real else ():
        numbers.settle_type(number_of(scalar))
    if name in _RANGE_CHECKED and not all(_fits(x, _dtype(name, like, x, kwargs)) for x in scalars):
        return NotImplemented

    def convert(x: Any) -> Any:
        if is_number(x):
            return numbers.converted(number_of(x), _wide(like, _dtype(name, like, x, kwargs)))
        if name in _CLAMPS and isinstance(x, int | float):
            return torch.full((), x, dtype=_dtype(name, like, x, kwargs))
        return x

    args, kwargs = tuple(map(convert, args)), {key: convert(x) for key, x in kwargs.items()}
    if name in _CLAMPS and like.requires_grad and torch.is_grad_enabled():
        return _clamped(function, args, kwargs)
    return function(*args, **kwargs)


def _needs_gradient(args: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


def _deciding(tensors: list[Tensor]) -> Tensor:
    """The one whose type counts most for a result's."""
    if len(tensors) == 1:
        return tensors[0]
    return max(tensors, key=lambda x: (x.is_floating_point(), x.dtype != torch.bool, x.dim() > 0))


def _dtype(name: str, like: Tensor, scalar: Any, kwargs: dict[str, Any]) -> torch.dtype:
    """That PyTorch would convert the scalar to."""
    if name in _FILLS:
        return like.dtype
    is_true_division = name in _DIVISIONS and kwargs.get("rounding_mode") is None
    return _result_type(like, 0.0 if is_true_division else plain(scalar))


def _wide(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Half types are multiplied with a scalar that keeps its precision."""
    return _promoted(dtype, torch.float32) if like.is_floating_point() else dtype


def _fits(scalar: Any, dtype: torch.dtype) -> bool:
    """The comparisons become conditions."""
    if dtype.is_complex or dtype == torch.bool:
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if dtype == torch.int64 and type(plain(scalar)) is int:
        return True
    return bool(
        abs(scalar) <= limits.max if dtype.is_floating_point else limits.min <= scalar <= limits.max
    )


def _clamped(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """With tensors for bounds, PyTorch gives an element that equals one another gradient."""
    x, name = args[0], name_of(function)
    given = dict(zip(["max"] if name == "clamp_max" else ["min", "max"], args[1:])) | kwargs
    low, high = (None if given.get(k) is None else given[k].to(x.dtype) for k in ("min", "max"))
    with torch.no_grad():
        result = x.clamp(low, high)
        is_inside = result == x
        if not _passes_gradient_at_a_bound():
            for bound in (low, high):
                is_inside = is_inside if bound is None else is_inside & (x != bound)
    result = torch.where(is_inside, x, result)
    return x.copy_(result) if function.__name__.endswith("_") else result


def _passes_gradient_at_a_bound() -> bool:
    """Releases of PyTorch differ."""
    with private.unrecorded(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), requires_grad=True)
        return bool(x.clamp(0, 1).grad_fn(torch.ones(())))  # type: ignore[misc, operator]
