"""Shared code. Equal kernels are shared anyway, so this only calls the function."""

from collections.abc import Callable
from typing import Any


def outlined_function(
    func: Callable[..., Any] | None = None, *hints: Any, **more_hints: Any
) -> Any:
    return outlined_function if func is None else func


function = outlined_function
