"""Chooses a decomposition, ours or PyTorch's, for the operators that have no lowering."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.capture.ops.registry import Function, functional_name, table_entry
from tremula.torch.private import OpOverload, decomposition_table

aten = torch.ops.aten

_OURS: dict[str, Callable[..., Any]] = {}


def decomposes(*names: str) -> Callable[[Function], Function]:
    """Registers a function of tensors for `op` or `op.overload`. It may return NotImplemented."""

    def register(function: Function) -> Function:
        _OURS.update(dict.fromkeys(names, function))
        return function

    return register


def _functional_form(op: OpOverload) -> OpOverload | None:
    """The operator that returns what `op` writes to its first or out= argument."""
    packet = getattr(aten, functional_name(op), None) if op.namespace == "aten" else None
    if packet is None or not private.schema(op).is_mutable:
        return None
    wanted = [(a.name, str(a.type)) for a in private.schema(op).arguments if not a.is_out]
    for name in packet.overloads():
        schema = private.schema(getattr(packet, name))
        # Further results would stand for further writes, which would be lost.
        is_whole = len(schema.returns) <= max(len(private.schema(op).returns), 1)
        if (
            is_whole
            and not schema.is_mutable
            and [(a.name, str(a.type)) for a in schema.arguments] == wanted
        ):
            return getattr(packet, name)
    return None


@functools.cache
def find_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if functional := _functional_form(op):
        outs = {a.name for a in private.schema(op).arguments if a.is_out}
        return lambda *args, **kwargs: functional(
            *args, **{k: v for k, v in kwargs.items() if k not in outs}
        )
    name = op.overloadpacket.__name__
    in_place = _OURS.get(name) if name.endswith("_") else None
    ours = in_place if private.schema(op).is_mutable else table_entry(_OURS, op)
    return ours or decomposition_table.get(op)
