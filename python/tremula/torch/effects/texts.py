"""Follows data into f-strings and `"...".format()` whose result goes straight to a call.

The text is real, so nothing can escape. If that call is no report, the data is pinned after all.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tremula.errors import line_of
from tremula.torch.effects.numpy_calls import NumpyCalls
from tremula.torch.effects.steps import Operand, Step
from tremula.torch.obstacles import Kind, Obstacles
from tremula.torch.reads import flow


class _Piece(NamedTuple):
    frame: types.FrameType
    use: flow.Use  # the call that gets the whole text
    step: Step
    line: str


def _between(text: str, pieces: Sequence[str]) -> list[list[str]]:
    """What lies around the pieces: in no way, in one, or in two of the ways that there are."""
    starts, ends, start, end = [], [], 0, len(text)
    for piece in pieces:
        if (found := text.find(piece, start)) < 0:
            return []
        starts.append(found)
        start = found + len(piece)
    for piece in reversed(pieces):
        ends.append(end := text.rfind(piece, 0, end))
    after = [0, *(start + len(piece) for start, piece in zip(starts, pieces))]
    rest = [text[low:high] for low, high in zip(after, [*starts, len(text)])]
    return [rest] * (1 if starts == ends[::-1] else 2)


def _joining(rest: Sequence[str]) -> Callable[..., str]:
    return lambda *pieces: "".join(a + b for a, b in zip(rest, (*pieces, "")))


class Texts:
    def __init__(self, calls: NumpyCalls, obstacles: Obstacles) -> None:
        self._calls, self._obstacles = calls, obstacles
        self._pending: list[_Piece] = []

    def format(
        self, function: Callable[..., str], operand: Operand, spec: Any, frame: types.FrameType
    ) -> str | None:
        """None if the text's way cannot be followed."""
        use = flow.call_that_gets_text(frame, is_format=function is format)
        if use is None:
            return None
        self._calls.state.note_read(operand, is_late=True)
        step = Step(function(operand.value, *spec), None, lambda x: function(x, *spec), (operand,))
        self._pending.append(_Piece(frame, use, step, line_of(frame)))
        return step.value

    def steps_for(self, frame: types.FrameType, arguments: Sequence[Any]) -> dict[int, Step]:
        """By their ids, for the texts among the arguments of the frame's running call."""
        place, groups, steps = flow.running_place(frame), dict[flow.Use, list[_Piece]](), {}
        for piece in self._pending:
            if piece.frame is frame and piece.use.place == place:
                groups.setdefault(piece.use, []).append(piece)
        texts = [x for x in arguments if type(x) is str]
        for pieces in groups.values():
            values = [piece.step.value for piece in pieces]
            ways = [(text, rest) for text in texts for rest in _between(text, values)]
            if len(ways) == 1 and id(ways[0][0]) not in steps:
                text, rest = ways[0]
                steps[id(text)] = Step(text, None, _joining(rest), tuple(x.step for x in pieces))
                self._pending = [x for x in self._pending if x not in pieces]
            elif ways:  # other data will tell which part of the text is which
                cause = "A number that it formats looks like another part of the text."
                self._obstacles.add(Kind.ODD_DATA, cause, "Pass the number itself.")
        return steps

    def finish(self) -> None:
        """While operators are still recorded."""
        while self._pending and not self._obstacles.first:
            piece = self._pending.pop(0)
            self._calls.pin(piece.step)
            if obstacle := self._obstacles.first:
                self._obstacles.first = obstacle._replace(line=piece.line)

    def close(self) -> None:
        self._pending = []
