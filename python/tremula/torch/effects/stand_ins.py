"""Lets `float`, `max`, `math.sqrt` and their like follow a Number.

Python insists that these give a real float, or it would branch on the value. So while a frame that
calls one of them runs, the name means something else in its globals.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import torch

from tremula.torch.effects import arrays
from tremula.torch.effects.numbers import MATH, Numbers, is_number
from tremula.torch.reads.bytecode import names_in

_MISSING = object()


class _Conversion(type):
    """Stands in for float or int. Other threads see it too, so it still answers `isinstance`."""

    convert: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.convert(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__)


class StandIns:
    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        functions = {name: self._following(getattr(math, name)) for name in MATH}
        module = types.ModuleType("math")
        vars(module).update(vars(math) | functions)
        self._by_id: dict[int, Any] = {id(getattr(math, n)): f for n, f in functions.items()}
        self._by_id |= {id(math): module, id(max): self._extreme(max), id(min): self._extreme(min)}
        self._by_id[id(torch.from_numpy)] = arrays.from_numpy
        for kind in (float, int):
            convert = staticmethod(self._following(kind))
            self._by_id[id(kind)] = _Conversion(kind.__name__, (kind,), {"convert": convert})
        self._of_code: dict[tuple[types.CodeType, int], dict[str, Any]] = {}
        self._globals: dict[str, Any] = {}
        self._hidden: dict[str, tuple[Any, Any]] = {}  # the original, and what is in its place

    def _following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def follow(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs:
                return function(*args, **kwargs)
            x = args[0]
            if isinstance(x, torch.Tensor) and x.numel() == 1 and self._numbers.is_recording:
                x = x.item()
            return x.owner.apply(function, x) if is_number(x) else function(x)

        return follow

    def _extreme(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def follow(*args: Any, **kwargs: Any) -> Any:
            are_numbers = len(args) == 2 and all(isinstance(x, float | int) for x in args)
            if are_numbers and not kwargs and any(map(is_number, args)):
                return self._numbers.apply(function, *args)
            return function(*args, **kwargs)

        return follow

    def show_to(self, frame: types.FrameType) -> None:
        """Until `hide`."""
        namespace, key = frame.f_globals, (frame.f_code, id(frame.f_globals))
        if key not in self._of_code:
            self._of_code[key] = {}
            for name in frame.f_code.co_names:
                value = namespace.get(name, frame.f_builtins.get(name))
                is_type = value is float or value is int
                if id(value) in self._by_id and (
                    not is_type or name in names_in(frame.f_code).only_called
                ):
                    self._of_code[key][name] = self._by_id[id(value)]
        self._globals = namespace
        for name, stand_in in self._of_code[key].items():
            self._hidden[name] = namespace.get(name, _MISSING), stand_in
            namespace[name] = stand_in

    def hide(self) -> None:
        while self._hidden:
            name, (original, stand_in) = self._hidden.popitem()
            if self._globals.get(name) is not stand_in:
                continue
            if original is _MISSING:
                del self._globals[name]
            else:
                self._globals[name] = original
