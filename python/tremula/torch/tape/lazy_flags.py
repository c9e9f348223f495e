"""PyTorch conjugates and negates by setting a flag, which a view on a tape cannot have.

So such views are made unseen, and the recorder sees the arithmetic where one is read.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.capture.geometry import only_aliases
from tremula.torch.private import OpOverload

aten = torch.ops.aten
SETTERS = aten._conj.default, aten._neg_view.default


def _has_flag(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_conj() or x.is_neg())


def _resolved(x: Any) -> Any:
    if not _has_flag(x):
        return x
    if x.is_neg():
        return _resolved(aten._neg_view.default(x)).neg()
    return aten._conj.default(x).conj_physical()


def _first_read(op: OpOverload) -> int:
    """A write to a flagged tensor is left for the recorder to refuse."""
    return int(private.schema(op).is_mutable)


def are_involved(op: OpOverload, args: Any) -> bool:
    if op in SETTERS:
        return True
    return any(map(_has_flag, args)) and any(map(_has_flag, args[_first_read(op) :]))


def run(op: OpOverload, args: Any, kwargs: Any, recorder: AbstractContextManager[Any]) -> Any:
    if op in SETTERS and isinstance(args[0], complex):  # autograd conjugates plain factors
        with recorder:
            return torch.full((), args[0].conjugate(), dtype=torch.complex128)
    if op in SETTERS or only_aliases(op):
        return op(*args, **kwargs)
    first = _first_read(op)
    with recorder:
        return op(*args[:first], *map(_resolved, args[first:]), **kwargs)
