"""Modules that programs import whether or not they use them."""

from collections.abc import Callable
from typing import Any

from tremula.errors import located


def refusing(module: str, way_out: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotImplementedError(located(f"Tremula has no ipu.{module}.{name}. {way_out}"))

    return refuse
