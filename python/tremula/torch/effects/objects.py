"""Takes containers and plain objects apart, past any hooks of their classes."""

import collections
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from tremula.torch.reads import kinds
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value

_CONTAINERS: tuple[type, ...] = (
    *(dict, collections.OrderedDict, collections.defaultdict),
    *(list, object, types.SimpleNamespace),
)


class Part(NamedTuple):
    put: Callable[[Any, Any, Any], None]  # into an object, under a key
    key: Any
    value: Any


def _put_item(mapping: Any, key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    base.__setitem__(mapping, key, value)


def _put_element(items: list[Any], place: int, value: Any) -> None:
    list.__setitem__(items, slice(place, place + 1), [value])


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    object.__getattribute__(owner, "__dict__")[name] = value


def is_container(value: Any) -> bool:
    kind: type = type(value)
    return kinds.native_base(kind) in _CONTAINERS and not kinds.is_stateless(value)


def parts_of(value: Any) -> list[Part]:
    kind, parts = type(value), []
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        parts += [Part(_put_item, *pair) for pair in base.items(value)]
    elif issubclass(kind, list):
        parts += [Part(_put_element, *pair) for pair in enumerate(list.copy(value))]
    if (attributes := slot_value(value, "__dict__")) is not MISSING:
        parts += [Part(_put_attribute, *pair) for pair in attributes.items()]
    for base in kind.__mro__:
        for name, member in vars(base).items():
            is_slot = type(member) is types.MemberDescriptorType and not name.startswith("__")
            if is_slot and (held := slot_value(value, name)) is not MISSING:
                parts.append(Part(object.__setattr__, name, held))
    return parts


def tuple_like(kind: type, items: list[Any]) -> Any:
    return tuple.__new__(kind, items) if kinds.native_base(kind) is tuple else kind(items)
