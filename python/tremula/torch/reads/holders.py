"""The places where Python keeps values, as a recorded call found them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tremula.torch.reads.guards import MISSING


@dataclass(eq=False)
class Namespace:
    """A dict: a plain one, or an object's, class's or module's."""

    node: int
    items: dict[Any, Any]
    before: dict[Any, Any]
    is_class: bool = False
    has_attributes: bool = False  # an instance's
    is_global: bool = False  # a class's or module's, of which only the names in use matter
    is_whole: bool = False  # whether its length and order are guarded too
    read: set[Any] = field(default_factory=set)
    stored: set[Any] = field(default_factory=set)  # before any read
    read_back: set[Any] = field(default_factory=set)  # of those
    stand_ins: dict[Any, Any] = field(default_factory=dict)

    def given(self, key: Any) -> Any:
        """What the call found there."""
        return self.stand_ins.get(key, self.before.get(key, MISSING))

    def stand_in(self, key: Any, value: Any) -> None:
        self.stand_ins[key] = value
        dict.__setitem__(self.items, key, value)


@dataclass(eq=False)
class Slot:
    """An attribute with no dict behind it, or a closure's cell."""

    node: int  # of the owner
    owner: Any
    name: str
    before: Any
    given: Any
    is_fixed: bool = False  # a part of a function or a wrapper, which a program does not set


def slot_value(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the second from an empty cell
        return MISSING


@dataclass(eq=False)
class Items:
    """A list."""

    node: int
    items: list[Any]
    before: list[Any]
    given: list[Any]


class Probe(NamedTuple):
    """An object that can only be asked what it holds."""

    node: int
    value: Any
    question: Callable[[Any], Any]
    answer: Any
