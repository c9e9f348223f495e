"""Takes containers and plain objects apart, past any hooks of their classes."""

import collections
import functools
import gc
import types
import weakref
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


class _Gone:
    """What a dead reference was made for."""


def _weak(make: Callable[[Any], Any], target: Any) -> Any:
    return make(_Gone() if target is None else target)


def _partial(function: Any, args: Any, keywords: Any, attributes: Any) -> Any:
    made: Any = functools.partial(id)
    made.__setstate__((function, args, keywords, attributes))
    return made


def _has_no_callback(reference: Any) -> bool:
    return not gc.get_referents(reference)


def recipe_of(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """For an object that gets its parts as it is made: a function that makes it, and those."""
    kind = type(value)
    if kind is weakref.ref and _has_no_callback(value):
        return functools.partial(_weak, weakref.ref), (value(),)
    if kind in weakref.ProxyTypes and _has_no_callback(value):
        return functools.partial(_weak, weakref.proxy), (kinds.referent_of(value),)
    if kind is functools.partial:
        return _partial, (value.func, value.args, value.keywords, vars(value))
    if kind is types.MethodType:
        return kind, (value.__func__, value.__self__)
    if kind is slice:
        return kind, (value.start, value.stop, value.step)
    if kind is collections.deque:
        return kind, (tuple(value), value.maxlen)
    if kind in (set, frozenset) and all(type(item) in (str, int) for item in value):
        return kind, (tuple(value),)
    return None


def tuple_like(kind: type, items: list[Any]) -> Any:
    return tuple.__new__(kind, items) if kinds.native_base(kind) is tuple else kind(items)
