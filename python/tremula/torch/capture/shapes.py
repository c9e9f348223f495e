"""PyTorch's shape rules, remembered: a model repeats few kinds of calls, and asking is slow."""

import functools
import logging
from typing import Any, NamedTuple

import torch

from tremula.torch import private
from tremula.torch.private import FakeTensor, OpOverload, fake_tensor

_CPU, _META = torch.device("cpu"), torch.device("meta")
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout)


class _Result(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int | None  # in the first argument's storage, for a view


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is FakeTensor and not value.dtype.is_complex and not value.is_neg():
        return value.shape, value.stride(), value.dtype, value.storage_offset()
    if kind in (list, tuple):
        return tuple(map(_key, value))
    if kind in _PLAIN or kind is torch.memory_format:
        return kind, value
    return object()  # equal to no other key


@functools.cache
def _may_be_remembered(op: OpOverload) -> bool:
    is_irregular = op.overloadpacket.__name__.startswith(("as_strided", "_neg_view"))
    return op.namespace in ("aten", "prims") and not (private.schema(op).is_mutable or is_irregular)


def _described(x: Any, op: OpOverload, args: Any) -> _Result | None:
    if type(x) is not FakeTensor or x.layout != torch.strided or x.dtype.is_complex:
        return None
    source = args[0] if args and type(args[0]) is FakeTensor else None
    if source is not None and private.storage_id(x) == private.storage_id(source):
        return _Result(x.shape, x.stride(), x.dtype, int(x.storage_offset()))
    is_dense = x.untyped_storage().nbytes() == x.numel() * x.dtype.itemsize
    return _Result(x.shape, x.stride(), x.dtype, None) if is_dense and not op.is_view else None


class ShapeRules:
    def __init__(self, mode: fake_tensor.FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Any, tuple[type, list[Any]]] = {}

    def results(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Fake tensors with no values yet."""
        if not _may_be_remembered(op):
            return self._ask(op, args, kwargs)
        key = op, _key(args), _key([*kwargs.items()]), torch.get_default_dtype()
        if known := self._known.get(key):
            made = [self._made(result, args) for result in known[1]]
            return made[0] if known[0] is FakeTensor else known[0](made)
        answer = self._ask(op, args, kwargs)
        parts = answer if type(answer) in (list, tuple) else [answer]
        results = [_described(x, op, args) for x in parts]
        if all(results):
            self._known[key] = type(answer), results
        return answer

    def _made(self, result: _Result, args: Any) -> torch.Tensor:
        meta = torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=_META)
        if result.offset is not None:
            meta.set_(args[0].untyped_storage(), result.offset, result.shape, result.strides)
        return FakeTensor(self._mode, meta, _CPU)

    def _ask(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        # A shape error is raised to the user, so PyTorch need not log it as well.
        fake_log = logging.getLogger(fake_tensor.__name__)
        was_disabled, fake_log.disabled = fake_log.disabled, True
        try:
            with self._mode:
                return op(*args, **kwargs)
        finally:
            fake_log.disabled = was_disabled
