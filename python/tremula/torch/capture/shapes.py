"""PyTorch's shape rules, remembered: a model repeats few kinds of calls, and asking is slow."""

import functools
import logging
import math
from typing import Any, NamedTuple

import torch

from tremula.torch import private
from tremula.torch.private import FakeTensor, OpOverload, fake_tensor

_CPU, _META = torch.device("cpu"), torch.device("meta")
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout)
_RESHAPES = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default
_PLAIN_VIEWS = (  # each takes one tensor
    *("alias", "detach", "expand", "permute", "select", "slice", "split", "split_with_sizes"),
    *("squeeze", "t", "transpose", "unbind", "unsqueeze", "view"),
)
_UNTAGGED_ACTIVATIONS = "hardswish_", "hardsigmoid_", "hardtanh_", "leaky_relu_"


class _Result(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int | None  # in the first argument's storage, for a view

    @property
    def is_plain(self) -> bool:
        return self.offset is None and self.strides == _dense_strides(self.shape)


def _key(value: Any, free: list[tuple[int, ...]]) -> Any:
    kind = type(value)
    if kind is FakeTensor and not value.dtype.is_complex and not value.is_neg():
        if value.shape in free:
            return free.index(value.shape), value.dtype
        return value.shape, value.stride(), value.dtype, value.storage_offset()
    if kind in (list, tuple):
        return tuple(_key(item, free) for item in value)
    if kind in _PLAIN or kind is torch.memory_format:
        return kind, value
    return object()  # equal to no other key


@functools.cache
def _may_be_remembered(op: OpOverload) -> bool:
    is_irregular = op.overloadpacket.__name__.startswith(("as_strided", "_neg_view"))
    return op.namespace in ("aten", "prims") and not (private.schema(op).is_mutable or is_irregular)


@functools.cache
def _changes_each_element(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    is_pointwise = torch.Tag.pointwise in op.tags or name in _UNTAGGED_ACTIVATIONS
    return op.namespace == "aten" and name.endswith("_") and is_pointwise


@functools.cache
def _is_plain_view(op: OpOverload) -> bool:
    is_named = op.namespace == "aten" and op.overloadpacket.__name__ in _PLAIN_VIEWS
    return is_named and private.overload_name(op) != "dtype"


def _is_only_geometry(x: Any) -> bool:
    """Whether it is a fake tensor with no flag or value that a view would have to pass on."""
    if type(x) is not FakeTensor or x.layout != torch.strided:
        return False
    return not (x.dtype.is_complex or x.is_neg()) and x.constant is None


def _meta_view(x: torch.Tensor, view: _Result) -> torch.Tensor:
    meta = torch.empty(0, dtype=view.dtype, device=_META)
    return meta.set_(x.untyped_storage(), view.offset or 0, view.shape, view.strides)


def _dense_view(x: Any, sizes: Any) -> _Result | None:
    """None, unless it plainly is one."""
    if not _is_only_geometry(x):
        return None
    if not all(type(n) is int for n in sizes) or x.stride() != _dense_strides(x.shape):
        return None
    known = math.prod(n for n in sizes if n != -1)
    if known <= 0 or sizes.count(-1) > 1:
        return None
    shape = torch.Size(x.numel() // known if n == -1 else n for n in sizes)
    if min(shape, default=1) <= 0 or shape.numel() != x.numel():
        return None
    return _Result(shape, _dense_strides(shape), x.dtype, int(x.storage_offset()))


def _described(x: Any, op: OpOverload, args: Any) -> _Result | None:
    if type(x) is not FakeTensor or x.layout != torch.strided or x.dtype.is_complex:
        return None
    source = args[0] if args and type(args[0]) is FakeTensor else None
    if source is not None and private.storage_id(x) == private.storage_id(source):
        return _Result(x.shape, x.stride(), x.dtype, int(x.storage_offset()))
    is_dense = x.untyped_storage().nbytes() == x.numel() * x.dtype.itemsize
    return _Result(x.shape, x.stride(), x.dtype, None) if is_dense and not op.is_view else None


def new_fake(
    mode: fake_tensor.FakeTensorMode, shape: Any, strides: Any, dtype: torch.dtype
) -> torch.Tensor:
    return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device=_META), _CPU)


@functools.cache
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _free_shapes(op: OpOverload, args: Any) -> list[tuple[int, ...]]:
    """Shapes on whose sizes the operator's rule does not depend: it only passes them on."""
    is_norm = op.overloadpacket.__name__ in ("native_batch_norm", "native_batch_norm_backward")
    is_pointwise = torch.Tag.pointwise in op.tags or _changes_each_element(op)
    if not (is_norm or is_pointwise) or type(args[0]) is not FakeTensor:
        return []
    shape = tuple(args[0].shape)
    free = [shape, shape[1:2]] if is_norm else [shape]
    tensors = [x for x in args if type(x) is FakeTensor and x.dim()]
    is_regular = all(x.shape in free and x.stride() == _dense_strides(x.shape) for x in tensors)
    return free if is_regular and len(shape) > 1 and min(shape) > 0 else []


class ShapeRules:
    def __init__(self, mode: fake_tensor.FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Any, tuple[type, list[Any], list[tuple[int, ...]]]] = {}
        self._checked: set[Any] = set()

    def results(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Fake tensors with no values yet."""
        if _changes_each_element(op) and not kwargs and getattr(args[0], "constant", 0) is None:
            return self._changed(op, args)
        if not _may_be_remembered(op):
            return self._ask(op, args, kwargs)
        if op in _RESHAPES and (reshaped := _dense_view(*args)):
            return self._made(reshaped, args, {})
        free = [] if kwargs else _free_shapes(op, args)
        key = op, _key(args, free), _key([*kwargs.items()], []), torch.get_default_dtype()
        if known := self._known.get(key):
            kind, results, first_free = known
            shapes = dict(zip(first_free, free))
            made = [self._made(result, args, shapes) for result in results]
            return made[0] if kind is FakeTensor else kind(made)
        answer = self._ask(op, args, kwargs)
        parts = answer if type(answer) in (list, tuple) else [answer]
        results = [_described(x, op, args) for x in parts]
        if all(x and (not free or x.is_plain) for x in results):
            self._known[key] = type(answer), results, free
        return answer

    def _changed(self, op: OpOverload, args: Any) -> torch.Tensor:
        """The result is the first argument, so PyTorch is asked only to check the call."""
        key = op, _key(args, _free_shapes(op, args)), torch.get_default_dtype()
        if key not in self._checked:
            self._ask(op, args, {})
            self._checked.add(key)
        return args[0]

    def _made(self, result: _Result, args: Any, shapes: dict[Any, Any]) -> torch.Tensor:
        if shape := shapes.get(result.shape):
            return new_fake(self._mode, shape, _dense_strides(shape), result.dtype)
        if result.offset is None:
            return new_fake(self._mode, result.shape, result.strides, result.dtype)
        return FakeTensor(self._mode, _meta_view(args[0], result), _CPU)

    def _views(self, op: OpOverload, x: Any, *rest: Any, **options: Any) -> Any:
        """PyTorch's C++ finds them many times as fast as the fake mode's Python does."""
        meta = _meta_view(x, _Result(x.shape, x.stride(), x.dtype, x.storage_offset()))
        views = op(meta, *rest, **options)
        if isinstance(views, torch.Tensor):
            return FakeTensor(self._mode, views, _CPU)
        return [FakeTensor(self._mode, view, _CPU) for view in views]

    def _ask(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if _is_plain_view(op) and _is_only_geometry(args[0]):
            return self._views(op, *args, **kwargs)
        # A shape error is raised to the user, so PyTorch need not log it as well.
        fake_log = logging.getLogger(fake_tensor.__name__)
        was_disabled, fake_log.disabled = fake_log.disabled, True
        try:
            with self._mode:
                return op(*args, **kwargs)
        finally:
            fake_log.disabled = was_disabled
