"""Which Python code is a library's that keeps no state of the user's. Its file decides that."""

import enum
import functools
import os
import sys
import sysconfig
import types
from typing import Any

import numpy as np
import torch
import typing_extensions

import tremula.errors
from tremula.torch.reads import kinds
from tremula.torch.reads.holders import slot_value


class Trust(enum.Enum):
    OWN = enum.auto()  # Tremula's, which is no part of the call
    LIBRARY = enum.auto()  # its globals are pinned, but not followed
    OPAQUE = enum.auto()  # the same, but it needs real numbers
    STANDARD = enum.auto()  # the rest of Python's library, which is followed
    USER = enum.auto()


FOLLOWED = Trust.STANDARD, Trust.USER

_STANDARD = {
    **dict.fromkeys(("json", "pickle", "statistics", "fractions", "pprint"), Trust.OPAQUE),
    **dict.fromkeys(
        (
            *("abc", "collections", "_collections_abc", "contextlib", "copy", "copyreg"),
            *("dataclasses", "enum", "functools", "inspect", "numbers", "operator", "re", "types"),
            *("sre_compile", "sre_parse", "typing", "warnings", "_py_warnings", "weakref"),
            *("_weakrefset", "os", "posixpath", "genericpath", "string", "textwrap", "reprlib"),
            *("importlib", "traceback", "annotationlib"),
        ),
        Trust.LIBRARY,
    ),
}
OWN_FOLDER = os.path.dirname(tremula.errors.__file__) + os.sep
_LIBRARIES = (*(x.__path__[0] + os.sep for x in (torch, np)), typing_extensions.__file__)
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=4096)
def _of_file(file: str) -> Trust:
    if file.startswith(OWN_FOLDER):
        return Trust.OWN
    if file.startswith(_LIBRARIES):
        return Trust.LIBRARY
    if file.startswith((_STANDARD_FOLDER, "<frozen ")):
        path = file.removeprefix(_STANDARD_FOLDER).removeprefix("<frozen ").removesuffix(">")
        package = path.partition(os.sep)[0].partition(".")[0]
        if package in sys.stdlib_module_names or package == "lib-dynload":
            return _STANDARD.get(package, Trust.STANDARD)
    return Trust.USER


def of_code(code: types.CodeType, namespace: dict[str, Any]) -> Trust:
    """Generated code, such as a dataclass's, belongs to the module whose globals it has."""
    is_generated = code.co_filename.startswith("<") and not code.co_filename.startswith("<frozen")
    return _of_file(str(namespace.get("__file__")) if is_generated else code.co_filename)


def is_library_module(module: Any) -> bool:
    """Those written in C have no file of their own, so their package's counts."""
    items = slot_value(module, "__dict__")
    if not isinstance(items, dict):
        return False
    package = str(items.get("__name__")).partition(".")[0]
    if not items.get("__file__") or items["__file__"] == "_ops.py":
        items = getattr(sys.modules.get(package), "__dict__", {})
    file = items.get("__file__")
    return _of_file(str(file)) not in FOLLOWED if file else package in sys.builtin_module_names


def is_library_class(kind: type) -> bool:
    return is_library_module(sys.modules.get(str(vars(kind).get("__module__"))))


def is_from_users_file(kind: type) -> bool:
    """Neither a library's, nor one of Python's own that is followed."""
    module = sys.modules.get(str(vars(kind).get("__module__")))
    file = getattr(module, "__file__", None)
    return _of_file(file) is Trust.USER if file else not is_library_module(module)


def functions_in(value: Any) -> list[Any]:
    """Those that a method, a property or a partial wraps, or else the value itself."""
    kind = type(value)
    if kind in (staticmethod, classmethod, property, types.MethodType, functools.partial):
        return [f for name in kinds.WRAPPERS[kind] for f in functions_in(slot_value(value, name))]
    return [value]


def has_users_code(value: Any, depth: int = 4) -> bool:
    """Whether calling it may run code that is followed, as a replaced function's does."""
    if type(value) is types.FunctionType and value.__closure__ is None:  # as most are
        return of_code(value.__code__, value.__globals__) is Trust.USER
    for part in functions_in(value):
        kind = part if issubclass(type(part), type) else type(part)
        if type(part) is types.FunctionType:
            cells = (slot_value(cell, "cell_contents") for cell in part.__closure__ or ())
            if of_code(part.__code__, part.__globals__) is Trust.USER:
                return True
            if depth and any(has_users_code(cell, depth - 1) for cell in cells):
                return True
        elif callable(part) and kinds.is_patchable(kind) and _is_users_class(kind):
            return True
    return False


def _is_users_class(kind: type) -> bool:
    package = str(vars(kind).get("__module__")).partition(".")[0]
    is_written_in_c = package.startswith("pybind11") or package.startswith("_")
    return package == "__main__" or not (is_written_in_c or is_library_class(kind))
