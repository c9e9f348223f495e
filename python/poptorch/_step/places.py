"""The places where Python keeps the values that a captured `forward` has read."""

import gc
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import torch

from tremula._engine import Load
from tremula.torch import private
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.sources import Source

Name = str | Callable[[Any], Any]
Key = tuple[int, Name]  # the holder's id, and the name


PLAIN = bool, int, float, str, type(None)
_MOST_ITEMS, _DEEPEST = 1000, 4  # beyond these, a container counts by its identity


class Same:
    """Equal only for the very same object."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


def items_of(value: Any, depth: int) -> list[Any] | None:
    if depth == _DEEPEST or not isinstance(value, dict | list | tuple) or len(value) > _MOST_ITEMS:
        return None
    return [x for pair in dict.items(value) for x in pair] if isinstance(value, dict) else [*value]


def array_form(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def form_of(
    value: Any, weights: dict[int, str], used: Container[int] | None = None, depth: int = 0
) -> Any:
    """Equal forms give equal programs. `weights` names the module's own tensors, by their ids.
    `used` has the ids of all storages whose values a program takes."""
    if isinstance(value, (*PLAIN, types.MethodType, torch.dtype, np.generic)):
        return value if value == value else repr(value)
    if isinstance(value, np.ndarray):
        return array_form(value)
    if id(value) in weights:
        return weights[id(value)], value.shape, value.dtype
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    if is_dense and used is not None and private.storage_id(value) not in used:
        return value.shape, value.dtype
    items = items_of(value, depth)
    return Same(value) if items is None else [form_of(x, weights, used, depth + 1) for x in items]


class Place(NamedTuple):
    """An entry of a dict, an attribute of a class or an object, or an object's answer."""

    holder: Any
    name: Name  # or the question for an object that can only be asked, as a set
    source: Source

    @property
    def key(self) -> Key:
        return id(self.holder), self.name

    @property
    def items(self) -> dict[str, Any] | None:
        """The dict that it is an entry of."""
        if not isinstance(self.name, str):
            return None
        if issubclass(type(self.holder), type):
            return gc.get_referents(vars(self.holder))[0]
        return self.holder if isinstance(self.holder, dict) else None

    @property
    def can_be_set(self) -> bool:
        return isinstance(self.name, str) and not issubclass(type(self.holder), torch.Tensor)

    def get(self) -> Any:
        if not isinstance(self.name, str):
            return self.name(self.holder)
        if (items := self.items) is not None:
            return dict.get(items, self.name, MISSING)
        return slot_value(self.holder, self.name)

    def set(self, value: Any) -> None:
        """Past any hook of the holder's class."""
        assert isinstance(self.name, str)
        if value is self.get():
            return
        base: Any = type if issubclass(type(self.holder), type) else object
        if isinstance(self.holder, dict) and value is MISSING:
            del self.holder[self.name]
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value
        elif value is MISSING:
            base.__delattr__(self.holder, self.name)
        else:
            base.__setattr__(self.holder, self.name, value)

    def add_node(self, nodes: GuardBuilder) -> int:
        """One that loads the value."""
        items = self.items
        holder = self.holder if items is None else items
        if nodes.node_of(holder) is None:
            nodes.name(nodes.constant(holder, self.source), holder)
        if items is not None:
            load = Load.Item
        else:
            load = Load.Attribute if isinstance(self.name, str) else Load.Call
        return nodes.add(load, nodes[holder], self.name, self.source)
