"""Modules that programs import, and import from, whether or not they use them."""

from collections.abc import Callable
from typing import Any, NoReturn

from tremula.errors import located


class _Absent:
    def __init__(self, name: str, way_out: str) -> None:
        self._name, self._way_out = name, way_out

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{self._name}.{name}", self._way_out)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(located(f"Tremula has no {self._name}. {self._way_out}"))

    __mro_entries__ = __call__  # as a base class


def refusing(module: str, way_out: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. Each name exists, and fails when it is called."""
    return _Absent(f"ipu.{module}", way_out).__getattr__
