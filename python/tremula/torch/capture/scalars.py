"""Computed scalars, where PyTorch would read their values though these fix no shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from tremula.torch import private
from tremula.torch.capture.fakes import Capture
from tremula.torch.private import pytree

Tensor = torch.Tensor


def _both(*names: str) -> list[Any]:
    """The functions and methods, with their in-place forms."""
    spellings = (
        getattr(o, n + end, None) for n in names for o in (torch, Tensor) for end in ("", "_")
    )
    return [function for function in spellings if function]


def _width(index: Any) -> int:
    """How many axes one part of a subscript takes."""
    if index is None or index is ... or isinstance(index, bool):
        return 0
    return index.dim() if isinstance(index, Tensor) and index.dtype == torch.bool else 1


def axis_of(x: Tensor, parts: list[Any], position: int) -> int:
    """The first that this part of a subscript takes."""
    if any(part is ... for part in parts[:position]):
        return x.dim() - sum(map(_width, parts[position:]))
    return sum(map(_width, parts[:position]))


class _Slice(NamedTuple):
    """A copy that stands for a view."""

    part: Tensor
    whole: Tensor
    axis: int
    places: Tensor


class ComputedScalars:
    def __init__(self, capture: Capture, module: torch.nn.Module) -> None:
        self._capture = capture
        self._slices: list[_Slice] = []
        # These read their count of batches, to make a momentum of it.
        averaging = [
            m for m in module.modules() if isinstance(m, private.NormBase) and m.momentum is None
        ]
        with private.without_function_hooks():
            self._counts = {
                id(m.running_mean): m.num_batches_tracked
                for m in averaging
                if m.running_mean is not None
            }
        self._rules: dict[Any, Callable[..., Any]] = {
            Tensor.__getitem__: self._get,
            Tensor.__setitem__: self._set,
            Tensor.__float__: self._count,
            F.batch_norm: self._batch_norm,
            F.pad: self._pad,
            F.leaky_relu: self._leaky_relu,
            **dict.fromkeys(_both("select"), self._select),
            **dict.fromkeys(_both("narrow"), self._narrow),
            **dict.fromkeys(_both("roll"), self._roll),
            **dict.fromkeys(_both("clamp", "clip"), self._clamp),
            **dict.fromkeys(_both("full", "full_like", "new_full"), self._full),
            **dict.fromkeys(_both("tensor", "as_tensor", "new_tensor"), self._from_list),
            **dict.fromkeys(_both("add", "sub", "addcmul", "addcdiv"), self._scaled),
        }

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._slices or not _writes(function, kwargs):
            return self._call(function, args, kwargs)
        versions = [(private.version(s.part), private.version(s.whole)) for s in self._slices]
        result = self._call(function, args, kwargs)
        for each, (version, _) in reversed(list(zip(self._slices, versions))):
            if private.version(each.part) != version:
                each.whole.index_copy_(each.axis, each.places, each.part)
        for each, (own, version) in zip(self._slices, versions):
            if private.version(each.whole) != version and private.version(each.part) == own:
                each.part.copy_(each.whole.index_select(each.axis, each.places))
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        rule = None if private.is_transformed() else self._rules.get(function)
        result = rule(function, *args, **kwargs) if rule else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result

    def _is_computed(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dim() == 0 and not self._capture.is_constant(x)

    def _is_place(self, x: Any) -> bool:
        return (
            self._is_computed(x)
            and x.dtype not in (torch.bool, torch.uint8)
            and not x.is_floating_point()
        )

    def _slice(self, x: Tensor, axis: int, start: Tensor, length: int = 1) -> Tensor:
        places = start.long().where(start >= 0, start + x.shape[axis]) + torch.arange(length)
        self._slices.append(_Slice(x.index_select(axis, places), x, axis, places))
        return self._slices[-1].part

    def _without_places(self, x: Tensor, subscript: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
        parts = list(subscript) if isinstance(subscript, tuple) else [subscript]
        if not any(map(self._is_place, parts)):
            return None
        for k, index in enumerate(parts):
            if self._is_place(index):
                x, parts[k] = self._slice(x, axis_of(x, parts, k), index), 0
        return x, tuple(parts)

    def _get(self, _: Any, x: Tensor, subscript: Any) -> Any:
        found = self._without_places(x, subscript)
        return found[0][found[1]] if found else NotImplemented

    def _set(self, _: Any, x: Tensor, subscript: Any, value: Any) -> Any:
        first = len(self._slices)
        if not (found := self._without_places(x, subscript)):
            return NotImplemented
        found[0][found[1]] = value
        while len(self._slices) > first:
            part, whole, axis, places = self._slices.pop()
            whole.index_copy_(axis, places, part)
        return None

    def _select(self, _: Any, input: Tensor, dim: Any, index: Any) -> Any:
        return (
            self._slice(input, dim, index).squeeze(dim) if self._is_place(index) else NotImplemented
        )

    def _narrow(self, _: Any, input: Tensor, dim: int, start: Any, length: Any) -> Any:
        return self._slice(input, dim, start, length) if self._is_place(start) else NotImplemented

    def _roll(self, _: Any, input: Tensor, shifts: Any, dims: Any = None) -> Any:
        if not any(map(self._is_place, shifts := pytree.tree_leaves(shifts))):
            return NotImplemented
        x = input.flatten() if dims is None else input
        for shift, dim in zip(shifts, pytree.tree_leaves(dims or 0), strict=True):
            x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % x.shape[dim])
        return x.view(input.shape)

    def _clamp(
        self, clamp: Any, input: Tensor, min: Any = None, max: Any = None, **options: Any
    ) -> Any:
        if min is None or max is None or self._is_computed(min) == self._is_computed(max):
            return NotImplemented
        return clamp(clamp(input, min), None, max, **options)

    def _full(self, full: Any, *args: Any, **options: Any) -> Any:
        *rest, value = (*args, options.pop("fill_value")) if "fill_value" in options else args
        if not self._is_computed(value):
            return NotImplemented
        zero: float = False if value.dtype == torch.bool else 0  # its type decides the dtype
        if value.is_floating_point():
            zero = 0.0
        needs_gradient = options.pop("requires_grad", False)
        blank = full(*rest, fill_value=zero, **options)
        return blank.copy_(value.detach()).requires_grad_(needs_gradient)

    def _from_list(self, make: Any, *args: Any, **options: Any) -> Any:
        def is_computed(x: Any) -> bool:
            return isinstance(x, Tensor) and x.numel() == 1 and not self._capture.is_constant(x)

        *rest, data = args or [None]
        if not isinstance(data, list | tuple) or not any(
            map(is_computed, leaves := pytree.tree_leaves(data))
        ):
            return NotImplemented
        needs_gradient = options.pop("requires_grad", False)
        with private.concrete():
            zeros = pytree.tree_map_only(Tensor, lambda x: torch.zeros((), dtype=x.dtype), data)
            own_type = getattr(rest[0], "dtype", None) if rest else None
            like = torch.tensor(zeros, dtype=options.get("dtype") or own_type)
        items = [torch.as_tensor(x, dtype=like.dtype).detach().reshape(()) for x in leaves]
        return torch.stack(items).view(like.shape).requires_grad_(needs_gradient)

    def _scaled(self, function: Any, *args: Any, **options: Any) -> Any:
        factor = options.pop("alpha", options.pop("value", None))
        if not self._is_computed(factor) or len(args) < 2:
            return NotImplemented
        return function(args[0], args[1] * factor.detach(), *args[2:], **options)

    def _pad(
        self, _: Any, input: Tensor, pad: Any, mode: str = "constant", value: Any = None
    ) -> Any:
        if mode != "constant" or not self._is_computed(value):
            return NotImplemented
        is_inside = F.pad(torch.ones_like(input, dtype=torch.bool), pad)
        return F.pad(input, pad).where(is_inside, value.detach().to(input.dtype))

    def _leaky_relu(
        self, _: Any, input: Tensor, negative_slope: Any = 0, inplace: bool = False
    ) -> Any:
        if not self._is_computed(negative_slope):
            return NotImplemented
        result = input.where(input > 0, input * negative_slope.detach())
        return input.copy_(result) if inplace else result

    def _count(self, _: Any, x: Tensor) -> Any:
        """`_batch_norm` makes up for this."""
        return 1.0 if any(x is count for count in self._counts.values()) else NotImplemented

    def _batch_norm(self, _: Any, x: Tensor, mean: Any, variance: Any, **options: Any) -> Any:
        count = self._counts.get(id(mean))
        if count is None or not options["training"]:
            return NotImplemented
        of_batch = torch.zeros_like(mean), torch.zeros_like(variance)
        options["momentum"] = 1.0
        result = F.batch_norm(x, *of_batch, **options)
        for average, new in zip((mean, variance), of_batch):
            average.add_((new - average) / count)
        return result


def _writes(function: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    is_special = name.endswith("__")
    in_place = name.startswith(("__i", "__setitem")) if is_special else name.endswith("_")
    return in_place or "out" in kwargs or bool(kwargs.get("inplace"))
