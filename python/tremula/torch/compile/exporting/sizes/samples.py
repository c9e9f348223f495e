"""Calls the function at sizes of our choice, and undoes each call."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.sizes.varying import first_difference
from tremula.errors import is_users
from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.compile.exporting.recorded import LoweredCall, RecordedCall
from tremula.torch.compile.exporting.sizes.declared import Declared, Point
from tremula.torch.compile.exporting.sizes.examples import examples_at
from tremula.torch.compile.exporting.sizes.saved import SavedState
from tremula.torch.compile.sizes.sampler import step_of
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.guards import Guard
from tremula.torch.tape.entries import Entry, Mark, Rewind, Tape, made_by
from tremula.torch.tape.shape_rules import Shaping, answers_of

NARROW_IT = "Give dynamic_shapes a min and a max that leave those sizes out."


def _special_axes(tensors: Iterable[Any]) -> list[list[int]]:
    """An axis of none or one has strides and steps that follow no formula."""
    return [[min(extent, 2) for extent in x.shape] for x in tensors]


def _form_of(entry: Entry) -> Any:
    return step_of(entry), _special_axes([*entry.operands, *made_by(entry)])


@dataclass(frozen=True, eq=False)
class Sample:
    point: Point
    program: _engine.Program
    tape: Tape
    shapings: tuple[Shaping, ...]
    guard: Guard
    arguments: Arguments

    def difference(self, other: "Sample") -> str | None:
        """The line at which they part in more than sizes, which may be empty, or None."""
        for mine, theirs in zip(self.tape.entries, other.tape.entries):
            if _form_of(mine) != _form_of(theirs):
                return "" if isinstance(mine, Mark | Rewind) else mine.origin.line
        for a, b in zip(self.shapings, other.shapings):
            if a.name != b.name or answers_of([a]) != answers_of([b]):
                return a.line
        line = first_difference(self.program, other.program)
        return line if self._outline() == other._outline() else line or ""

    def _outline(self) -> Any:
        return len(self.tape.entries), len(self.shapings), _special_axes(self.program.outputs)


def _line_of(error: Exception) -> str:
    places = [x for x in traceback.walk_tb(error.__traceback__) if is_users(x[0])]
    return f"{places[-1][0].f_code.co_filename}:{places[-1][1]}" if places else ""


class Caller:
    def __init__(
        self,
        function: Callable[..., Any],
        example: Arguments,
        declared: Declared,
        real: LoweredCall,
        saved: SavedState,
    ) -> None:
        self.function, self.declared, self.real = function, declared, real
        self._example, self._saved = example, saved
        self._samples: dict[Point, Sample] = {}

    def examples_at(self, point: Point) -> Iterator[Arguments]:
        return examples_at(point, self.function, self._example, self.declared)

    def refusal(self, point: Point, cause: str, line: str, way_out: str = NARROW_IT) -> Refusal:
        return Refusal(Kind.SIZE, self._at(point, cause), way_out, line)

    def _at(self, point: Point, cause: str) -> str:
        return f"With {self.declared.words_for(point)}: {cause}"

    @contextlib.contextmanager
    def calling(self, point: Point) -> Iterator[None]:
        """Around a call, which it undoes. What the call raises becomes a Refusal."""
        try:
            yield
        except Refusal as refusal:
            kind, cause, way_out, line = refusal.obstacle
            raise type(refusal)(kind, self._at(point, cause), way_out, line) from None
        except Exception as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            cause = f"It raises {type(error).__name__} ({reason})."
            way_out = f"{NARROW_IT} Declare each axis that varies, and equal ones by one name."
            raise self.refusal(point, cause, _line_of(error), way_out) from error
        finally:
            self._saved.restore()

    def sample_at(self, point: Point) -> Sample:
        if point in self._samples:
            return self._samples[point]
        refusals = []
        for arguments in self.examples_at(point):
            try:
                with self.calling(point):
                    return self._samples.setdefault(point, self._record(point, arguments))
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _record(self, point: Point, arguments: Arguments) -> Sample:
        recorded = RecordedCall(self.function, arguments, is_sample=True)
        recording, inputs = recorded.recording, {id(x) for _, x in arguments.inputs}

        def save(tensor: torch.Tensor) -> None:
            if id(tensor) not in inputs:
                self._saved.add_tensor(tensor)

        recording.snapshot.tensors.on_add = save
        try:
            recorded.call()
            lowered = recorded.lower()
        finally:
            self._saved.add_containers(recording.snapshot)
        # Else one program could leave out a write that another needs.
        if differing := lowered.variables.keys() ^ self.real.variables.keys():
            cause = f"It differs from the example in whether it uses {min(differing)}."
            raise Refusal(Kind.SIZE, cause, NARROW_IT, "")
        if lowered.outputs != self.real.outputs:
            raise Refusal(
                Kind.SIZE, "Its result has other parts than the example's.", NARROW_IT, ""
            )
        shapings, guard = tuple(recording.recorder.shapings or ()), recording.snapshot.nodes.guard
        recording.release()
        return Sample(point, lowered.program, lowered.tape, shapings, guard, arguments)
