"""Tells a list that is only appended to from one that is also read."""

from collections.abc import Callable, Iterable
from typing import Any

_UNSEEN = {"__class__", "__getattribute__", "__new__", "__init__", "__class_getitem__", "__hash__"}


class Log:
    def __init__(self, items: Any, is_forwards: Callable[[], bool]) -> None:
        """`is_forwards` says whether the code that runs is part of `forward`."""
        self._is_forwards = is_forwards
        self.added: list[Any] = []
        self.is_read = False
        kind: Any = type(items)
        methods = (name for name, x in vars(kind).items() if callable(x) and name not in _UNSEEN)
        members = {name: self._reading(getattr(kind, name)) for name in methods}

        def extend(own: Any, values: Iterable[Any]) -> None:
            self.added += (values := list(values))
            kind.extend(own, values)

        def add(own: Any, values: Iterable[Any]) -> Any:
            extend(own, values)
            return own

        members |= {"append": lambda own, x: extend(own, [x]), "extend": extend, "__iadd__": add}
        arguments = [items] if kind is list else [items, items.maxlen]
        self.stand_in = type(kind.__name__, (kind,), members)(*arguments)

    def _reading(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def read(*args: Any, **kwargs: Any) -> Any:
            self.is_read |= self._is_forwards()
            return method(*args, **kwargs)

        return read
