"""What a program assumes of a call's arguments."""

import weakref
from collections.abc import Collection, MutableMapping
from typing import Any

import torch

from tremula.errors import Error, strict
from tremula.torch import structures


def _holds_items(value: Any, mapping: MutableMapping[Any, Any]) -> bool:
    return isinstance(value, dict) and value.keys() == set(mapping)


def _constant(value: Any) -> Any:
    signature = structures.flatten(value, tensors := list[torch.Tensor]())
    return signature, *(repr(x.tolist()) for x in tensors)


def _details(mapping: MutableMapping[Any, Any], names: Collection[str]) -> tuple[Any, ...]:
    """Its order, and the attributes that are compiled in, such as a batch of graphs' slices."""
    own = getattr(mapping, "__dict__", {})
    attributes = [
        (name, _constant(own[name]))
        for name in sorted(own.keys() & names)
        if not (
            name in mapping or type(own[name]) is weakref.ref or _holds_items(own[name], mapping)
        )
    ]
    return () if strict() else tuple(mapping), *attributes


def signature_of(arguments: Any, tensors: list[torch.Tensor], attributes: Collection[str]) -> Any:
    """Collects the tensors. `attributes` are those of mappings that `forward` reads."""
    mappings: list[Any] = []
    try:
        signature = structures.flatten(arguments, tensors, None, mappings)
    except RecursionError:
        raise Error("An argument is nested too deeply, or holds itself. Flatten it.") from None
    return (signature, *(_details(x, attributes) for x in mappings)) if mappings else signature
