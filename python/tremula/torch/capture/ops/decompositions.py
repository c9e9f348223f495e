"""Chooses a decomposition, ours or PyTorch's, for the operators that have no lowering."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from tremula.torch.capture.ops.registry import Function, functional_name, table_entry

aten = torch.ops.aten

_OURS: dict[str, Callable[..., Any]] = {}


def decomposes(*names: str) -> Callable[[Function], Function]:
    """Registers a function of tensors for `op` or `op.overload`. It may return NotImplemented."""

    def register(function: Function) -> Function:
        _OURS.update(dict.fromkeys(names, function))
        return function

    return register


def _functional_form(op: torch._ops.OpOverload) -> torch._ops.OpOverload | None:
    """The operator that returns what `op` writes to its first or out= argument."""
    packet = getattr(aten, functional_name(op), None) if op.namespace == "aten" else None
    if packet is None or not op._schema.is_mutable:
        return None
    wanted = [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]
    for name in packet.overloads():
        schema = getattr(packet, name)._schema
        if not schema.is_mutable and [(a.name, str(a.type)) for a in schema.arguments] == wanted:
            return getattr(packet, name)
    return None


@functools.cache
def find_decomposition(op: torch._ops.OpOverload) -> Callable[..., Any] | None:
    if functional := _functional_form(op):
        outs = {a.name for a in op._schema.arguments if a.is_out}
        return lambda *args, **kwargs: functional(
            *args, **{k: v for k, v in kwargs.items() if k not in outs}
        )
    ours = None if op._schema.is_mutable else table_entry(_OURS, op)
    return ours or decomposition_table.get(op)
