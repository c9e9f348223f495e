"""Turns Python's changing numbers and arrays into tensors, where PyTorch's functions get them."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from poptorch._step.host.draws import Draws
from poptorch._step.host.numbers import HostNumbers, formula_of, is_array, is_stand_in
from tremula.torch import private
from tremula.torch.capture.scalars import axis_of
from tremula.torch.effects import scalars
from tremula.torch.effects.numbers import call_with_pinned, is_number, plain
from tremula.torch.obstacles import Pause
from tremula.torch.private import pytree
from tremula.torch.reads.patches import Patches
from tremula.torch.reads.shadows import Shadows

Tensor = torch.Tensor

_TYPED_TENSORS = [f"{x}Tensor" for x in ("Float", "Double", "Half", "Long", "Int", "Bool", "Byte")]
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# A computed place fixes no shape in these. It has this position, or this name.
_PLACES: dict[Any, tuple[int, str]] = {
    getattr(owner, name): place
    for name, place in {
        "roll": (1, "shifts"),
        "select": (2, "index"),
        "narrow": (2, "start"),
    }.items()
    for owner in (torch, Tensor)
}


def _has_stand_in(leaf: Any) -> bool:
    return any(map(is_stand_in, (leaf.start, leaf.stop) if type(leaf) is slice else (leaf,)))


def _is_place(value: Any) -> bool:
    return is_number(value) and type(plain(value)) is int


class _TypedTensor(type):
    """Of what stands in for `torch.FloatTensor` and its kin."""

    real: Any
    construct: Callable[..., Tensor]

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        return cls.construct(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


class Operands(TorchFunctionMode):
    def __init__(
        self, numbers: HostNumbers, draws: Draws, generators: Container[int], pause: Pause
    ) -> None:
        """`generators` has the ids of those whose draws are followed."""
        super().__init__()
        self._numbers, self._draws, self._generators = numbers, draws, generators
        self._pause = pause
        numbers.call_torch = self._call

    def follow_constructors(self, patches: Patches, shadows: Shadows) -> None:
        """Those that no function mode sees."""
        from_numpy = torch.from_numpy
        replacements: dict[str, Any] = {
            "from_numpy": lambda x: self._numbers.tensor_of(x) if is_array(x) else from_numpy(x)
        }
        for name in _TYPED_TENSORS:
            kind = getattr(torch, name)
            construct = staticmethod(self._constructing(kind, kind.dtype))
            replacements[name] = _TypedTensor(name, (), {"real": kind, "construct": construct})
        for name, replacement in replacements.items():
            shadows.add_for_users(getattr(torch, name), replacement)
            patches.replace(torch, name, replacement)
        make = Tensor.__new__

        def __new__(kind: type, *args: Any, **kwargs: Any) -> Any:
            plain = functools.partial(make, kind)
            construct = self._constructing(plain, torch.get_default_dtype())
            return (construct if kind is Tensor else plain)(*args, **kwargs)

        patches.replace(Tensor, "__new__", staticmethod(__new__))

    def _constructing(self, real: Any, dtype: torch.dtype) -> Callable[..., Tensor]:
        def construct(*args: Any, **kwargs: Any) -> Tensor:
            is_data = len(args) == 1 and not is_number(args[0])  # and not a size
            if is_data and any(map(is_stand_in, pytree.tree_leaves(args))):
                return self._from_data(args, {"dtype": dtype})
            return real(*args, **kwargs)

        return construct

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.type:
            args = [x.real if type(x) is _TypedTensor else x for x in args]
        with self._pause:
            if id(kwargs.get("generator")) in self._generators:
                drawn = self._draws.from_pytorch(function, args, dict(kwargs))
                if drawn is not NotImplemented:
                    return drawn
            is_plain = not any(map(_has_stand_in, pytree.tree_leaves((args, kwargs))))
        return function(*args, **kwargs) if is_plain else self._call(function, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _FROM_DATA and args:
            return self._from_data(args, kwargs)
        args, kwargs = self._with_tensors(is_array, (list(args), kwargs))
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            args[:2] = self._narrowed(*args[:2])
            is_tuple = type(args[1]) is tuple
            args[1] = tuple(map(self._index, args[1])) if is_tuple else self._index(args[1])
            args[2:] = self._with_tensors(is_number, args[2:])
        elif function in _PLACES:
            position, name = _PLACES[function]
            holder, key = (kwargs, name) if name in kwargs else (args, position)
            holder[key] = self._with_tensors(_is_place, holder[key])
        if not any(map(_has_stand_in, pytree.tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        result = scalars.with_tensors(self._numbers, function, args, kwargs)
        return call_with_pinned(function, args, kwargs) if result is NotImplemented else result

    def _with_tensors(self, is_wanted: Any, structure: Any) -> Any:
        return pytree.tree_map(
            lambda x: self._numbers.tensor_of(x) if is_wanted(x) else x, structure
        )

    def _index(self, part: Any) -> Any:
        if type(part) is list and any(map(_is_place, part)):
            return self._from_data([part], {})
        return self._numbers.tensor_of(part) if _is_place(part) else part

    def _from_data(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        *owner, data = args
        dtype = kwargs.get("dtype") or (owner[0].dtype if owner else None)
        values = pytree.tree_map(lambda x: formula_of(x).value if is_stand_in(x) else x, data)
        values = pytree.tree_map_only(Tensor, lambda x: x.dtype, values)
        with private.concrete():
            zeros = pytree.tree_map_only(torch.dtype, lambda x: torch.zeros((), dtype=x), values)
            like = torch.tensor(zeros, dtype=dtype)
        leaves = pytree.tree_leaves(self._with_tensors(is_stand_in, data))
        parts = [torch.as_tensor(x, dtype=like.dtype).detach().flatten() for x in leaves]
        return torch.cat(parts).view(like.shape).requires_grad_(kwargs.get("requires_grad", False))

    def _narrowed(self, x: Tensor, subscript: Any) -> tuple[Tensor, Any]:
        """A slice may move, if it keeps its length and stays inside."""
        parts = list(subscript) if type(subscript) is tuple else [subscript]
        for k, part in enumerate(parts):
            if type(part) is not slice or not _is_place(part.start):
                continue
            axis = axis_of(x, parts, k)
            is_simple = part.step is None and part.stop is not None
            if is_simple and 0 <= part.start < part.stop <= x.shape[axis]:
                length = int(part.stop - part.start)
                x = x.narrow(axis, self._with_tensors(_is_place, part.start), length)
                parts[k] = slice(None)
        return x, tuple(parts) if type(subscript) is tuple else parts[0]
