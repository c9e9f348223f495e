"""The places where Python keeps the values that a captured `forward` has read."""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

from tremula._engine import Load
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.sources import Source

Name = str | Callable[[Any], Any]
Key = tuple[int, Name]  # the holder's id, and the name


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

    def get(self) -> Any:
        if not isinstance(self.name, str):
            return self.name(self.holder)
        if (items := self.items) is not None:
            return dict.get(items, self.name, MISSING)
        return slot_value(self.holder, self.name)

    def set(self, value: Any) -> None:
        """Past any hook of the holder's class."""
        assert isinstance(self.name, str)
        if issubclass(type(self.holder), type):
            type.__setattr__(self.holder, self.name, value)  # which clears the caches of lookups
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            object.__setattr__(self.holder, self.name, value)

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
