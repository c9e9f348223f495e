"""Moves local variables between a frame and the function that stands for a run of it."""

import ctypes
import gc
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any

# From 3.14 on, a frame keeps each value that is overwritten from outside until it returns.
SITES_ASSIGN = sys.version_info >= (3, 14)


class _InTransit(threading.local):
    frame: types.FrameType | None = None  # of the run that has just ended
    values: dict[str, Any] | None = None  # for a site to assign


_in_transit = _InTransit()


def read_locals(frame: types.FrameType, names: Iterable[str]) -> dict[str, Any]:
    """Those that are bound."""
    view = frame.f_locals
    values = {name: view[name] for name in names if name in view}
    if sys.version_info < (3, 13):  # then it is a copy, which would keep all values alive
        view.clear()
    return values


def assign_locals(frame: types.FrameType, values: dict[str, Any]) -> None:
    if SITES_ASSIGN:
        _in_transit.values = values
    elif sys.version_info >= (3, 13):
        frame.f_locals.update(values)
    else:
        view = frame.f_locals
        view.clear()  # or it would write back a cell that another thread has just changed
        view.update(values)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        view.clear()


def take_values() -> dict[str, Any]:
    values, _in_transit.values = _in_transit.values, None
    return values or {}


def keep_frame() -> None:
    """The caller's variables outlive it. One that nothing reads may still own a file or a lock."""
    _in_transit.frame = sys._getframe(1)


def take_frame() -> types.FrameType | None:
    frame, _in_transit.frame = _in_transit.frame, None
    return frame


def if_finalized(value: Any) -> Any:
    """The value, if it or one of its items has a finalizer, which could be missed. Else None."""
    kinds = {type(x) for x in (value, *gc.get_referents(value))} - {types.GeneratorType}
    return value if any("__del__" in vars(x) for kind in kinds for x in kind.__mro__) else None


def replace_traceback(error: BaseException, traceback: types.TracebackType) -> None:
    """Of the exception that is being handled."""
    error.__traceback__ = traceback
    if sys.version_info < (3, 11):  # then a bare `raise` takes it from the thread's state
        stolen = [ctypes.py_object(x) for x in (type(error), error, traceback)]
        for reference in stolen:
            ctypes.pythonapi.Py_IncRef(reference)
        ctypes.pythonapi.PyErr_SetExcInfo(*stolen)
