"""The kinds of object whose state a guard can check. Any other kind is an obstacle."""

import collections
import contextvars
import enum
import functools
import io
import operator
import os
import re
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tremula.torch import private

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

CACHED_FUNCTION = type(functools.cache(id))
# Compared by value.
VALUES = (
    *(int, float, complex, str, bytes, range),
    *(np.number, np.bool_, np.dtype, torch.device, torch.Size),
)
# Compared by identity. Files and the environment are used through functions, which are seen.
_STATELESS = (
    *(type(None), bool, type(...), type(NotImplemented), enum.Enum, re.Pattern, io.IOBase),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    *(types.CodeType, types.GenericAlias, types.UnionType, type(os.environ)),
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
    *(operator.attrgetter, operator.itemgetter, np.ufunc, type(np.sum)),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, *private.OPERATORS),
)
_STATELESS_MODULES = ("typing", "_abc", "datetime")
# By their ids. Asking about a class takes long, and most objects have one of these.
_COMMON_WITH_STATE = frozenset(
    map(id, (int, float, str, tuple, list, dict, collections.OrderedDict, types.FunctionType))
) | {id(torch.Tensor), id(torch.nn.Parameter)}

# The objects that only wrap others, with the attributes that hold those.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    types.SimpleNamespace: ("__dict__",),
}


def _value_of_variable(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


class _Catcher:
    def __add__(self, other: Any) -> Any:
        return other


_CATCHER = _Catcher()


def referent_of(proxy: Any) -> Any:
    """None if it is gone. Adding two proxies adds their objects, and runs no code of this one's."""
    try:
        return weakref.proxy(_CATCHER) + proxy
    except ReferenceError:
        return None


# For the objects that can only be asked what they hold.
PROBES: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys((set, frozenset), tuple),
    collections.deque: lambda queue: (queue.maxlen, *queue),
    types.MappingProxyType: lambda mapping: tuple(mapping.items()),
    weakref.ref: lambda reference: (reference(),),
    **dict.fromkeys(weakref.ProxyTypes, lambda proxy: (referent_of(proxy),)),
    contextvars.ContextVar: _value_of_variable,
    type(threading.Lock()): operator.methodcaller("locked"),
    type(threading.RLock()): operator.methodcaller("_is_owned"),
    operator.methodcaller: lambda caller: caller.__reduce__()[1],
    threading.local: lambda local: tuple(vars(local).items()),
}


def array_contents(array: np.ndarray) -> bytes:
    return f"{array.shape}{array.strides}{array.dtype.str}".encode() + array.tobytes()


def own_order(mapping: collections.OrderedDict[Any, Any]) -> bool | tuple[Any, ...]:
    """It is not always that of the dict below."""
    keys = tuple(collections.OrderedDict.keys(mapping))
    return all(map(operator.is_, keys, dict.keys(mapping))) or keys


def is_patchable(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def native_base(kind: type) -> type:
    """The first of its bases that is written in C."""
    for base in kind.__mro__:
        if not is_patchable(base) or type(vars(base).get("__new__")) is types.BuiltinFunctionType:
            return base
    return object


def is_bound_to_state(function: Any) -> bool:
    """Of a built-in function or method."""
    owner = function.__self__
    if issubclass(type(owner), type):
        return is_patchable(owner)
    return function.__module__ is None and owner is not None


def is_stateless(value: Any) -> bool:
    kind = type(value)
    if id(kind) in _COMMON_WITH_STATE:
        return False
    is_enum = "__entries" in vars(kind)  # pybind11's
    return (
        kind is object
        or is_enum
        or issubclass(kind, _STATELESS)
        or kind.__module__ in _STATELESS_MODULES
    )
