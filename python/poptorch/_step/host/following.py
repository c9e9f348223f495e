"""Follows Python through one capture: which stand-ins it needs, and what becomes of its changes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from poptorch._step.host import changes, generators
from poptorch._step.host.changes import Change, Fate, Judge
from poptorch._step.host.journal import Journal
from poptorch._step.host.operands import Operands
from poptorch._step.host.script import Script
from poptorch._step.host.trees import Followed, Tree, Weights
from poptorch._step.host.writer import ScriptWriter
from poptorch._step.places import Key
from poptorch._step.reads import Reads
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture.tracer import Tracer
from tremula.torch.effects.stand_ins import add_arithmetic_shadows


class Following:
    """A capture that finds something new to follow is thrown away, and the next has stand-ins."""

    def __init__(
        self,
        followed: Followed,
        weights: Weights,
        tracer: Tracer,
        reads: Reads,
        follows_draws: bool,
    ) -> None:
        self._followed, self._weights, self._size = followed, weights, followed.size()
        self._tracer, self._reads, self._follows_draws = tracer, reads, follows_draws
        self._places = set(followed.places)
        self.writer = ScriptWriter(followed, weights, tracer, reads)
        sources = (*generators.GLOBAL, *followed.generators.values())
        self._states = {id(x): (x, generators.state_of(x)) for x in sources}
        self._jumps: list[tuple[Any, Any, Any]] = []
        self._to_undo: list[Change] | None = None
        self._used: set[int] = set()  # the tensors and arrays that an outdated capture needed
        self.script: Script | None = None
        self.unguarded: set[Key] = set()  # places that say nothing about the program

    @property
    def is_outdated(self) -> bool:
        return self._followed.size() != self._size

    def ask(self, question: Callable[[], Any]) -> Any:
        """A front end's number, which is asked anew for each micro-batch."""
        self._followed.asks_front_end = True
        return self.writer.numbers.call(question) if self._size else question()

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        if not self._size:
            yield
            return
        writer, reads = self.writer, self._reads
        with private.without_function_hooks():
            writer.put_stand_ins(self._follows_draws)
        add_arithmetic_shadows(reads.shadows)
        drawn = self._followed.generators if self._follows_draws else {}
        if drawn:
            writer.draws.follow_global_generators(reads.patches, reads.shadows)
        operands = Operands(writer.numbers, writer.draws, drawn, reads.pause)
        operands.follow_constructors(reads.patches, reads.shadows)
        with operands:
            yield

    def _find_changes(self, is_involved: Callable[[Any], bool] = lambda _: False) -> list[Change]:
        found = changes.find(self._reads, is_involved)
        return [change for change in found if change.place.key not in self._places]

    def _find_jumps(self) -> None:
        states = self._reads.generators | self._states
        now = ((source, before, generators.state_of(source)) for source, before in states.values())
        self._jumps = [jump for jump in now if not generators.are_equal(*jump[1:])]

    def conclude(self, judge: Judge, returned: Any, carries: bool, has_drawn: bool) -> None:
        """`carries` says whether a call has several micro-batches, and `has_drawn` whether one of
        PyTorch's functions was given a generator."""
        followed = self._followed
        self.writer.numbers.is_recording = False
        self._find_jumps()
        drawn = [source for source, *_ in self._jumps]
        reached = (source for source, _ in self._reads.generators.values())
        drawn += filter(generators.is_pytorchs, reached if has_drawn else ())
        followed.generators |= {id(source): source for source in drawn}
        for source in self._reads.advanced_counts():
            raise Error(
                f"`forward` advances '{source}', an itertools.count, which a compiled model cannot "
                "repeat. Count with a number and += instead."
            )
        arrays = {id(array) for array, _ in self._reads.written_arrays()}
        used = judge.used | arrays
        found = self._to_undo = self._find_changes(
            lambda x: id(x) in judge.written or id(x) in arrays or followed.draws_from(x)
        )
        self.writer.note_needs(used, carries)
        fates = judge.fates(found)
        repeated = [change for change, fate in zip(found, fates) if fate is Fate.REPEATED]
        for change in filter(lambda x: x.is_read, repeated):
            followed.places[change.place.key] = change.place
            followed.logs.update(edit.path for edit in change.edits if edit.is_append())
        followed.assigned |= {x.place.key: x.place for x in repeated if not x.is_read}
        followed.read.update(key for key, first in self._reads.firsts.items() if first.is_read)
        followed.places |= {key: x for key, x in followed.assigned.items() if key in followed.read}
        if self.is_outdated:
            self._used = used
            return
        self._to_undo = [change for change, fate in zip(found, fates) if fate is not Fate.LEFT]
        self.unguarded = set(followed.places)
        if self._size or repeated:
            self.writer.finish(repeated, returned)
            self.script = self.writer.script
            self.script.jumps = [] if self._follows_draws else self._jumps

    def conclude_once(self, judge: Judge, leaves_changes: bool) -> None:
        """For a program that repeats none of Python's work, as on an IPU."""
        found = self._find_changes()
        computing = {id(change.place.holder) for change in found if judge.computed_in(change)}
        left = [x for x in found if leaves_changes and id(x.place.holder) not in computing]
        self._to_undo = [x for x in found if all(x is not other for other in left)]
        self.unguarded = {x.place.key for x in left if self._reads.is_added_to(x.place)}
        if not leaves_changes:
            self._find_jumps()

    def undo(self) -> None:
        """In any case, and last. Only caches keep what the capture has put there."""
        self.writer.numbers.is_recording = False
        if self._to_undo is None:
            self._to_undo = self._find_changes()
            self._find_jumps()
        for array, before in self._reads.written_arrays():
            array[...] = before
        for change in self._to_undo:
            change.undo()
        self.writer.journal.undo()
        self.writer.numbers.close()
        self.writer.results.clear()
        self._to_undo = []
        for source, before, _ in self._jumps:
            generators.set_state(source, before)
        if self._used:
            tree = Tree(self._followed, self._weights)
            self._followed.tensors.update(x.path for x in tree.nodes if id(x.value) in self._used)

    def repeats_all_draws(self) -> bool:
        """After `undo`: whether the script leaves each generator as the capture did."""
        if not self.script or not self._jumps:
            return True
        trial = Journal()
        try:
            return self.script.run(trial) is not None and all(
                generators.are_equal(generators.state_of(source), after)
                for source, _, after in self._jumps
            )
        finally:
            trial.undo()
