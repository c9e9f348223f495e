"""Objects that have another type for a while, so that their use can be seen.

Each gets its real type back in place, so nothing that keeps one is left with a stand-in.
"""

import contextlib
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

import tremula._engine as _engine

_real_types: dict[int, tuple[Any, type]] = {}  # by the id of the object, which this keeps alive


def disguise(value: Any, kind: type) -> None:
    """`kind` lives for ever, and gives the real type as `__class__`."""
    _real_types[id(value)] = value, type(value)
    _engine.set_type(value, kind)


def reveal(value: Any) -> None:
    if id(value) in _real_types:
        _engine.set_type(*_real_types.pop(id(value)))


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """All have their real types for a while."""
    disguised = [(value, type(value)) for value, _ in _real_types.values()]
    for value, kind in _real_types.values():
        _engine.set_type(value, kind)
    try:
        yield
    finally:
        for value, kind in disguised:
            if id(value) in _real_types:
                _engine.set_type(value, kind)


def is_disguised(value: Any) -> bool:
    return id(value) in _real_types


def real_type(value: Any) -> type:
    return _real_types[id(value)][1] if id(value) in _real_types else type(value)


def is_held(holder: Any, known: int) -> bool:
    """Whether `holder.stand_in` has other references than the holder's and the `known` ones."""
    lone = types.SimpleNamespace(stand_in=object())  # Python's own count differs by release
    return sys.getrefcount(holder.stand_in) > sys.getrefcount(lone.stand_in) + known


def opaque_type(members: dict[str, Any], real_class: property) -> type:
    """For numbers and arrays. It is no subclass of theirs, which C code would read unseen."""
    kind: Any = _engine.new_opaque_type()
    for name, member in members.items():
        setattr(kind, name, member)
    gc.get_referents(vars(kind))[0]["__class__"] = real_class  # setattr would change its metaclass
    kind.__doc__ = None  # any assignment clears the caches of lookups
    return kind
