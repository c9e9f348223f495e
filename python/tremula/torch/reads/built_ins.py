"""What is known of the functions and classes that are written in C. The rest are obstacles."""

import collections
import enum
from typing import Any

import torch

from tremula.torch.reads import kinds


class Verdict(enum.Enum):
    # Its result depends on its arguments alone, and it changes only containers, which are watched.
    PURE = enum.auto()
    OPAQUE = enum.auto()  # the same, but it reads numbers and lists past their methods
    FOR_LIBRARIES = enum.auto()  # a library's own uses do not reach the user's state
    UNKNOWN = enum.auto()


_MODULES = {
    **dict.fromkeys(
        (
            *("builtins", "math", "cmath", "itertools", "functools", "collections", "operator"),
            *("abc", "weakref", "warnings", "thread", "re", "sre", "contextvars", "bisect"),
            *("typing", "types", "string", "torch", "numpy", "pybind11_builtins"),
        ),
        Verdict.PURE,
    ),
    **dict.fromkeys(
        ("struct", "heapq", "json", "decimal", "array", "statistics", "optree"), Verdict.OPAQUE
    ),
    **dict.fromkeys(("sys", "imp"), Verdict.FOR_LIBRARIES),
}
_FUNCTIONS = {
    **dict.fromkeys(
        (
            *("print", "open", "input", "exec", "eval", "breakpoint", "fromfile", "from_file"),
            *("tofile", "dump", "start_new_thread", "start_joinable_thread", "manual_seed", "seed"),
            *("initial_seed", "cache_clear", "cache_info", "_to_dlpack", "getcontext"),
            *("setprofile", "settrace", "__subclasses__"),
        ),
        Verdict.UNKNOWN,
    ),
    **dict.fromkeys(("globals", "__import__", "id"), Verdict.FOR_LIBRARIES),
    **dict.fromkeys(("fspath", "getpid", "isenabled", "intern"), Verdict.PURE),
}


def _of_module(name: Any) -> Verdict:
    if ".random" in str(name):
        return Verdict.UNKNOWN
    return _MODULES.get(str(name).lstrip("_").partition(".")[0], Verdict.UNKNOWN)


def of_function(function: Any) -> Verdict:
    if function.__name__ in _FUNCTIONS:
        return _FUNCTIONS[function.__name__]
    module, owner = function.__module__, function.__self__
    if module is None:
        kind = owner if issubclass(type(owner), type) else type(owner)
        module = kinds.native_base(kind).__module__
    return _of_module(module)


def of_class(kind: type) -> Verdict:
    """No event shows that a class is called, so its constructor is judged once it is reached."""
    base = kinds.native_base(kind)
    if issubclass(base, BaseException):
        return Verdict.PURE
    if issubclass(kind, torch.Tensor) and kind is not torch.Tensor and kind.__new__ is base.__new__:
        return Verdict.UNKNOWN  # this constructor fails under a dispatch mode
    if base is collections.deque or base.__module__ == "datetime":
        return Verdict.OPAQUE
    return _of_module(base.__module__)
