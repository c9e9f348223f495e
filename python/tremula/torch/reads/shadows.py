"""Gives names such as `id`, `type` and `float` another meaning while a frame that uses them runs.

No event shows a built-in function's arguments, and Python insists that `float` gives a real float.
"""

import types
from collections.abc import Callable
from typing import Any

import torch

from tremula.torch.reads import disguises
from tremula.torch.reads.bytecode import names_in


class _PosesAsItsBase(type):
    """Other threads see a shadow too, so one for a class still answers `isinstance`."""

    construct: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.construct(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__bases__)


def shadow_class(kind: type, construct: Callable[..., Any]) -> type:
    return _PosesAsItsBase(kind.__name__, (kind,), {"construct": staticmethod(construct)})


def _type_of(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return type(*args, **kwargs)
    kind = args[0].__class__ if disguises.is_disguised(args[0]) else type(args[0])
    return _TYPE if kind is type else kind  # it may be compared with the name `type`


_TYPE = shadow_class(type, _type_of)


class Shadows:
    def __init__(self) -> None:
        self._for_arithmetic: dict[int, Any] = {}  # by the original's id
        self._for_users: dict[int, Any] = {}
        self.are_on = False  # they are needed only where numbers may have stand-ins

    def add_for_arithmetic(self, original: Any, shadow: Any) -> None:
        """A class is shadowed only in code that does nothing with it but call it."""
        self._for_arithmetic[id(original)] = self._for_users[id(original)] = shadow
        self.are_on = True

    def add_for_users(self, original: Any, shadow: Any) -> None:
        self._for_users[id(original)] = shadow

    def for_frame(self, frame: types.FrameType, computes: bool, is_users: bool) -> dict[str, Any]:
        code, found = frame.f_code, {}
        if frame.f_globals is vars(torch.overrides):  # it must find a stand-in's own hook
            return {}
        by_id = self._for_users if is_users else self._for_arithmetic if computes else {}
        for name in code.co_names:
            value = frame.f_globals.get(name, frame.f_builtins.get(name))
            if value is type and not names_in(code).defines_classes:
                found[name] = _TYPE
            elif id(value) in by_id:
                names = names_in(code)
                if name in (names.only_called if type(value) is type else names.globals):
                    found[name] = by_id[id(value)]
        return found
