"""Follows data into formatted text that goes straight to a call.

The text is real, so nothing can escape. If that call is no report, the data is pinned after all.
"""

import itertools
import math
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tremula.errors import line_of
from tremula.torch.effects.numpy_calls import NumpyCalls
from tremula.torch.effects.steps import Operand, Step
from tremula.torch.obstacles import Kind, Obstacles
from tremula.torch.reads import flow

# One of the fields for `%`, with the plain text before it.
_FIELD = re.compile(r"([^%]*)%(?:\([^)]*\))?([-+ #0-9.*]*[hlL]?.)")
_MOST_READINGS = 4096


class _Piece(NamedTuple):
    frame: types.FrameType
    way: flow.Way
    operand: Operand
    texts: dict[int, Step]  # by the place of each field that it may be for
    line: str


def _text(function: Callable[[Any], str], operand: Operand) -> Step:
    return Step(function(operand.value), None, function, (operand,))


def _in_fields(template: str, function: Any, operand: Operand) -> dict[int, Step]:
    """`%` does not say for which field it converts a value."""
    fields = [(before, field) for before, field in _FIELD.findall(template) if field != "%"]
    if function in (str, repr):  # the value may be an item of a list, whose text is then padded
        texts = {k: field for k, (_, field) in enumerate(fields) if field[-1] in "sra"}
        are_plain = all(len(field) == 1 for field in texts.values())
        return dict.fromkeys(texts, _text(function, operand)) if are_plain else {}
    if function is int and not isinstance(operand.value, int | np.integer):  # a NaN would raise
        return {}
    return {
        place: _text(f"{before}%{field}".__mod__, operand)
        for place, (before, field) in enumerate(fields)
        if field[-1] in ("diu" if function is int else "eEfFgG")
    }


def _readings(pieces: Sequence[_Piece]) -> set[tuple[Step, ...]]:
    """The texts that the pieces may have become."""
    choices = itertools.product(*(x.texts for x in pieces))
    return {
        tuple(x.texts[place] for x, place in zip(pieces, places))
        for places in choices
        if all(map(operator.le, places, places[1:]))
    }


def _between(text: str, pieces: Sequence[str]) -> list[list[str]]:
    """What lies around the pieces: in no way, in one, or in two of the ways that there are."""
    starts, last_starts, start, end = [], [], 0, len(text)
    for piece in pieces:
        if (found := text.find(piece, start)) < 0:
            return []
        starts.append(found)
        start = found + len(piece)
    for piece in reversed(pieces):
        last_starts.append(end := text.rfind(piece, 0, end))
    after = [0, *(start + len(piece) for start, piece in zip(starts, pieces))]
    rest = [text[low:high] for low, high in zip(after, [*starts, len(text)])]
    return [rest] * (1 if starts == last_starts[::-1] else 2)


def _joining(rest: Sequence[str]) -> Callable[..., str]:
    return lambda *pieces: "".join(a + b for a, b in zip(rest, (*pieces, "")))


class Texts:
    def __init__(self, calls: NumpyCalls, obstacles: Obstacles) -> None:
        self._calls, self._obstacles = calls, obstacles
        self._pending: list[_Piece] = []

    def follow(
        self, function: Callable[..., Any], operand: Operand, spec: Any, frame: types.FrameType
    ) -> bool:
        """The frame is converting a value with `function`. False if its way is not known."""
        if (way := flow.way_of_text(frame, function)) is None:
            return False
        if way.template is None:
            texts = {0: _text(lambda x: function(x, *spec), operand)}
        elif not (texts := _in_fields(way.template, function, operand)):
            return False
        self._calls.state.note_read(operand, is_late=True)
        self._pending.append(_Piece(frame, way, operand, texts, line_of(frame)))
        return True

    def steps_for(self, frame: types.FrameType, arguments: Sequence[Any]) -> dict[int, Step]:
        """By their ids, for the texts among the arguments of the frame's running call.

        The true reading is among those that are tried, so it is known if no other fits.
        """
        call, groups, steps = flow.running_place(frame), dict[int, list[_Piece]](), {}
        for piece in self._pending:
            if piece.frame is frame and piece.way.call == call:
                groups.setdefault(piece.way.text, []).append(piece)
        for pieces in groups.values():
            if math.prod(len(x.texts) for x in pieces) > _MOST_READINGS:
                continue
            fits = [
                Step(text, None, _joining(rest), reading)
                for reading in _readings(pieces)
                for text in arguments
                if type(text) is str
                for rest in _between(text, [x.value for x in reading])
            ]
            if len(fits) == 1 and id(fits[0].value) not in steps:
                steps[id(fits[0].value)] = fits[0]
                self._pending = [x for x in self._pending if x not in pieces]
            elif fits:  # other data will tell which part of the text is which
                cause = "A number that it formats looks like another part of the text."
                self._obstacles.add(Kind.ODD_DATA, cause, "Pass the number itself.")
        return steps

    def finish(self) -> None:
        """While operators are still recorded."""
        while self._pending and not self._obstacles.first:
            piece = self._pending.pop(0)
            self._calls.pin(piece.operand)
            if obstacle := self._obstacles.first:
                self._obstacles.first = obstacle._replace(line=piece.line)

    def close(self) -> None:
        self._pending = []
