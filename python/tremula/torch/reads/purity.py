"""Which objects and built-in functions have no state or effect that a guard would miss."""

import collections
import enum
import functools
import io
import logging
import re
import sys
import threading
import types
from typing import Any

import numpy as np
import torch

from tremula.torch import private

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Their own globals are taken to be constant, but for those that `recording` lists.
_TRUSTED = {"torch", "numpy", "tremula", *sys.stdlib_module_names} - {"__main__"}
_PURE_MODULES = {
    *("builtins", "math", "cmath", "itertools", "functools", "collections", "operator", "abc"),
    *("weakref", "warnings", "thread", "sys", "re", "sre", "contextvars", "struct", "heapq"),
    *("bisect", "imp", "json", "typing", "types", "string", "decimal", "torch", "numpy", "optree"),
}
_IMPURE_FUNCTIONS = {
    *("print", "open", "input", "exec", "globals", "breakpoint", "start_new_thread", "fromfile"),
    *("tofile", "manual_seed", "seed", "initial_seed"),
}
_PURE_FUNCTIONS = {"fspath", "getpid", "isenabled"}

# Compared by value.
VALUES = (
    int,
    float,
    complex,
    str,
    bytes,
    range,
    np.number,
    np.bool_,
    np.dtype,
    torch.device,
    torch.Size,
)
# Compared by identity. The files and locks among them are used through functions, which are seen.
_STATELESS = (
    *(type(None), bool, type(...), type(NotImplemented), enum.Enum, re.Pattern, io.IOBase),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    *(
        type(vars(collections.namedtuple("Pair", "first"))["first"]),
        types.CodeType,
        types.GenericAlias,
        types.UnionType,
        logging.Handler,
    ),
    *(type(threading.Lock()), type(threading.RLock()), np.ufunc, type(np.sum)),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, *private.OPERATORS),
)
_STATELESS_MODULES = ("typing", "_abc", "datetime", "decimal", "operator")


def is_trusted(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _TRUSTED


def is_patchable(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


@functools.lru_cache(maxsize=4096)
def native_base(kind: type) -> type:
    """The first of its bases that is written in C."""
    return next(
        base
        for base in kind.__mro__
        if not is_patchable(base)
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def is_stateless(value: Any) -> bool:
    kind = type(value)
    is_enum = hasattr(kind, "__members__")  # pybind11's
    return (
        kind is object
        or is_enum
        or issubclass(kind, _STATELESS)
        or kind.__module__ in _STATELESS_MODULES
    )


def is_pure(function: Any) -> bool:
    """Of a built-in function or method. It may change lists and dicts, which are watched."""
    if function.__name__ in _IMPURE_FUNCTIONS or function.__name__ in _PURE_FUNCTIONS:
        return function.__name__ in _PURE_FUNCTIONS
    module, owner = function.__module__, function.__self__
    if module is None:
        module = native_base(owner if isinstance(owner, type) else type(owner)).__module__
    return module.lstrip("_").partition(".")[0] in _PURE_MODULES and ".random" not in module
