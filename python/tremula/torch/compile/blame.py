"""Where in its statements a recorded call met its obstacle."""

import sys
import types
import weakref
from typing import Any, NamedTuple

from tremula.torch.reads import trust
from tremula.torch.reads.sources import Source


class Place(NamedTuple):
    code: types.CodeType
    line: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line} in {self.code.co_name}"


class Blame(NamedTuple):
    places: tuple[Place, ...] = ()  # the user's frames, from the outermost
    source: Source | None = None  # that was read last, or that keeps changing
    wrapped: tuple[weakref.ref[Any], ...] = ()  # each DistributedDataParallel that it had reached


def is_followed(frame: types.FrameType) -> bool:
    return trust.of_code(frame.f_code, frame.f_globals) is trust.Trust.USER


def places_below(outer: types.FrameType | None) -> tuple[Place, ...]:
    """Of the running frames that `outer` has called."""
    places, frame = [], sys._getframe(1)
    while frame is not outer and frame.f_back:
        if is_followed(frame):
            places.append(Place(frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(places))
