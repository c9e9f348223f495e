"""A module whose calls are compiled."""

import functools
from typing import Any

import torch

from tremula.torch.compile.function import CompiledFunction


@functools.cache
def _compiled_class(original: type) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_call(*args, **kwargs)

    def reduce(self: Any, protocol: Any) -> Any:
        return compile_module, (self._compiled_call.__wrapped__, self._compiled_call._strict)

    members = {
        "__slots__": ("_compiled_call",),
        "__call__": call,
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
    }
    return type(original)(original.__name__, (original,), members)


def compile_module(module: torch.nn.Module, strict: bool) -> torch.nn.Module:
    """It shares the module's attributes, so that `state_dict()` has the same keys."""
    if hasattr(type(module), "_compiled_call"):
        return module
    kind: type = type(module)
    twin: torch.nn.Module = object.__new__(_compiled_class(kind))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "_compiled_call", CompiledFunction(module, strict))
    return twin
