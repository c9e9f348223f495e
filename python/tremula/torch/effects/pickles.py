"""Follows `pickle.dumps` of plain values, which caches use as keys."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from tremula.torch.effects.numbers import call_with_pinned, plain
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.tracker import Tracker

_VALUES = type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size
_DUMPS = pickle.dumps


def _check(value: Any) -> None:
    """The pickler would read any other object past its hooks."""
    kind = type(plain(value))
    if kind in (tuple, list, dict):
        for item in value.items() if kind is dict else value:
            _check(item)
    elif kind not in _VALUES:
        raise Refusal(Kind.CODE, f"It pickles a {value.__class__.__name__}.")


def follow_pickling(tracker: Tracker, is_recording: Callable[[], bool]) -> None:
    def dumps(*args: Any, **kwargs: Any) -> Any:
        if is_recording():
            with tracker.snapshot.noting():
                _check((args, kwargs))
        return call_with_pinned(_DUMPS, args, kwargs)

    tracker.replace_function(pickle, "dumps", _DUMPS, dumps)
