"""Decides whether the Python in a backward pass may be recorded once, and then skipped.

It may if it reads only its arguments and constants, and calls only PyTorch's operators. The trial
itself refuses those that draw random numbers, or write to a tensor that is older than the pass.
"""

import builtins
import dis
import math
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch.nn import functional as F

from tremula.torch import private
from tremula.torch.compile.autograd.graph import Binding

_Function = TypeVar("_Function", bound=Callable[..., Any])

IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, range, slice),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_MARK = "is_pure_for_tremula"
_NAMESPACES = torch, torch.nn, F, torch.linalg, torch.special, torch.fft, math
_BUILTINS = {
    *("abs", "all", "any", "bool", "enumerate", "float", "int", "isinstance", "len", "list", "max"),
    *("min", "pow", "range", "reversed", "round", "slice", "sorted", "sum", "tuple", "zip"),
    *("AssertionError", "NotImplementedError", "RuntimeError", "TypeError", "ValueError"),
}
_OTHER_ATTRIBUTES = {
    *("saved_tensors", "needs_input_grad", "nn", "functional", "linalg", "special", "fft"),
    *("Tensor", "Size", "finfo", "eps", "tiny", "no_grad", "append", "extend"),
}
# A tensor has these too, but they reach autograd's state or its memory.
_STATEFUL = (
    *("_", "grad", "backward", "register_", "retain", "module_load", "apply_", "map"),
    *("data_ptr", "numpy", "untyped_", "storage", "share_", "set_"),
)
_EFFECTS = (
    "STORE_ATTR",
    "STORE_GLOBAL",
    "DELETE_ATTR",
    "DELETE_GLOBAL",
    "IMPORT_",
    "LOAD_NAME",
    "LOAD_BUILD_CLASS",
)
_DECORATORS = "torch.autograd.function", "torch.amp.autocast_mode"


def mark_pure(function: _Function) -> _Function:
    """Vouches for a `backward` whose code alone does not show it."""
    setattr(function, _MARK, True)
    return function


def mark_checkpoint_pure() -> None:
    """Vouches for the function of the innermost checkpoint. Call it inside that function."""
    if isinstance(hook := private.current_unpack_hook(), types.FunctionType):
        mark_pure(hook)


def is_marked(function: Any) -> bool:
    return getattr(function, _MARK, False)


def is_ours(function: Any) -> bool:
    return function.__module__.startswith("tremula.torch.capture.")


def _is_operator(name: str) -> bool:
    if name.startswith(_STATEFUL):
        return False
    if isinstance(vars(torch).get(name), torch.dtype | torch.memory_format):
        return True
    is_in_torch = name in private.TORCH_OPERATORS
    return is_in_torch or any(hasattr(owner, name) for owner in (torch.Tensor, *_NAMESPACES[2:]))


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    if isinstance(value, types.BuiltinFunctionType):
        module = sys.modules.get(value.__module__ or "")
        return module in _NAMESPACES and _is_operator(value.__name__)
    return type(value) in IMMUTABLE or any(value is x for x in (*_NAMESPACES, torch.Tensor))


class _Check:
    def __init__(self, attributes: Collection[str]) -> None:
        self._attributes = {*attributes, *_OTHER_ATTRIBUTES}
        self._seen: set[Any] = set()
        self.bindings: list[Binding] = []

    def function(self, function: Any) -> bool:
        if not isinstance(function, types.FunctionType):
            return False
        if function in self._seen:
            return True
        self._seen.add(function)
        if function.__globals__.get("__name__") in _DECORATORS:
            return self.function(getattr(function, "__wrapped__", None))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if function.__closure__ or not _is_constant(defaults):
            return False
        return self._code(function.__code__, function.__globals__)

    def _code(self, code: types.CodeType, namespace: dict[str, Any]) -> bool:
        for instruction in dis.get_instructions(code):
            kind, name = instruction.opname, instruction.argval
            if kind.startswith(_EFFECTS):
                return False
            if kind == "LOAD_GLOBAL" and not self._global(namespace, name):
                return False
            is_attribute = kind in ("LOAD_ATTR", "LOAD_METHOD")
            if is_attribute and name not in self._attributes and not _is_operator(name):
                return False
        inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
        return all(self._code(x, namespace) for x in inner)

    def _global(self, namespace: dict[str, Any], name: str) -> bool:
        if name not in namespace:
            return name in _BUILTINS and hasattr(builtins, name)
        value = namespace[name]
        self.bindings.append(Binding(namespace, name, value))
        return _is_constant(value) or self.function(value)


def bindings_of(backward: Any, attributes: Collection[str]) -> list[Binding] | None:
    """The globals that must stay the same, or None if it is not pure. `attributes` are ctx's."""
    if is_ours(backward) or is_marked(backward):
        return []
    check = _Check(attributes)
    return check.bindings if check.function(backward) else None
