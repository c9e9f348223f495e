"""What a call leaves in Python for the next one. It becomes a write to a variable, or is refused.

A file has no Python. So each later call must find the objects as the recorded one did, but for the
values of tensors and of an optimizer's numbers.
"""

import collections
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from tremula.torch.compile.recording import Recording
from tremula.torch.effects.formulas import Number, are_same
from tremula.torch.effects.numbers import is_number, number_of
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.sources import Attribute, Source
from tremula.torch.reads.watched import Watch
from tremula.torch.tape.entries import Buffer, Operation, Tape, View
from tremula.torch.tape.regions import Regions

_USE_A_TENSOR = "Keep it in a tensor, or do that outside the function."


class Replacement(NamedTuple):
    """The next call reads `new` where this one read `old`."""

    old: View
    new: View
    source: Source


def _refusal(cause: str, way_out: str = _USE_A_TENSOR) -> Refusal:
    return Refusal(Kind.EFFECT, cause, way_out, "")


def _reads_shifting_items(watch: Watch) -> bool:
    """Whether appending brings an item that the call has not seen to a place that it reads."""
    places = {key[0] for key in watch.read if type(key) is tuple}
    if getattr(watch.container, "maxlen", None) and any(place >= 0 for place in places):
        return True
    following = (place + len(watch.appended) for place in places if place < 0)
    return any(place < 0 and place not in places for place in following)


def _is_gradient(source: Source) -> bool:
    return isinstance(source, Attribute) and source.name == "grad"


def _overlap(a: View, b: View) -> bool:
    return a.start < b.start + b.span and b.start < a.start + a.span


class CarriedState:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._snapshot = recording, recording.snapshot
        self._sources = recording.snapshot.nodes.sources
        self._new_numbers: dict[int, torch.Tensor] = {}  # by the node that they go to
        # By id. A stand-in stays the same object when it becomes a real number.
        self._stand_ins: dict[int, tuple[Any, Number]] = {}

    def note_numbers(self) -> None:
        """At the end of the call, while operators are still recorded."""
        numbers = self._recording.numbers
        for namespace in self._snapshot.namespaces.values():
            for key, given in namespace.stand_ins.items():
                now = dict.get(namespace.items, key)
                if is_number(given) and is_number(now) and now is not given:
                    old, new = number_of(given), numbers.as_tensor(number_of(now))
                    if old.node is not None and new.dtype == numbers.as_tensor(old).dtype:
                        self._new_numbers[old.node] = new
        self._stand_ins = {id(x.stand_in): (x.stand_in, x) for x in numbers.with_stand_ins()}

    def objects_afterwards(self, arguments: Any) -> list[Any]:
        """The object of each of the guard's nodes, as the next call would find it."""
        for watch in self._snapshot.watched.watches.values():
            if watch.appended and _reads_shifting_items(watch):
                raise _refusal(f"It appends to {self._sources[watch.node]}, and reads it.")
        guard = self._snapshot.nodes.guard
        if (objects := guard.match(arguments)) is None:
            raise self._changes(guard.failed_source)
        self._check_numbers(objects)
        self._check_moves(objects)
        return objects

    def _changes(self, source: Source) -> Refusal:
        way_out = f"{_USE_A_TENSOR} If only the first call does it, export again."
        return _refusal(f"It changes {source} in Python, which a file cannot.", way_out)

    def _check_numbers(self, objects: list[Any]) -> None:
        for number in self._recording.numbers.sources:
            assert number.node is not None
            is_carried = number.node in self._new_numbers
            if not is_carried and not are_same(objects[number.node], number.value):
                raise self._changes(self._sources[number.node])
        # A running maximum may have kept its value in this call, but other data would change it.
        for node, value in enumerate(objects):
            if id(value) in self._stand_ins and node not in self._new_numbers:
                _, number = self._stand_ins[id(value)]
                if not number.is_pinned:
                    source = self._sources[node]
                    raise _refusal(f"It computes {source} in Python, for the next call to read.")

    def _check_moves(self, objects: list[Any]) -> None:
        """The guard sees only a part of an object, and another part may matter in a new place."""
        nodes, watches = self._snapshot.nodes, self._snapshot.watched.watches
        for node, value in nodes.named():
            now = objects[node]
            is_seen_whole = type(value) in (dict, list) and id(value) not in watches
            if is_seen_whole or issubclass(type(now), torch.Tensor | np.ndarray):
                continue
            if now is not value and nodes.node_of(now) is not None:
                cause = f"It moves {nodes.source_of(now)} to {nodes.source_of(value)} in Python."
                raise _refusal(cause, "Copy the values of its tensors instead.")

    def replacements(
        self, objects: list[Any], tape: Tape, regions: Regions, outputs: list[View]
    ) -> list[Replacement]:
        """Of numbers, and of tensors that were put in another's place or given new `.data`."""
        view_of, resolve = self._recording.recorder.view_of, regions.resolve
        changed = [
            (held, now)
            for held in self._snapshot.tensors
            if (now := view_of(objects[held.node])) != held.view and not now.is_empty
        ]
        found = [
            Replacement(resolve(x.view), resolve(now), self._sources[x.node]) for x, now in changed
        ]
        operands = (view for entry in tape.entries for view in entry.operands)
        used = {view.buffer for view in (*operands, *outputs, *(x.new for x in found))}
        # A gradient that nothing reads would only take room in the file.
        found = [x for x in found if x.old.buffer in used or not _is_gradient(x.source)]
        found = [x for x in found if x.old != x.new]
        for old, _, source in found:
            if len(tape.region_of(old).owners) > 1 or not old.is_dense:
                raise _refusal(f"It replaces {source}, which is a view.", "Make that a copy.")
        _check_new_aliases(found, tape)
        for node, new in self._new_numbers.items():
            old = regions.owner_views[node]
            found.append(Replacement(old, resolve(view_of(new)), self._sources[node]))
        return found


def _check_new_aliases(replacements: list[Replacement], tape: Tape) -> None:
    """Variables are apart, so a write to one would miss another that has come to share memory."""
    operations = (entry for entry in tape.entries if isinstance(entry, Operation))
    written = {view.buffer for entry in operations for view in entry.written}
    replaced = {x.old.buffer for x in replacements}
    sharers: dict[Buffer, list[Replacement]] = collections.defaultdict(list)
    for x in replacements:
        sharers[x.new.buffer].append(x)
    for buffer, group in sharers.items():
        pairs = [
            (a, b.old.buffer) for a, b in itertools.combinations(group, 2) if _overlap(a.new, b.new)
        ]
        if buffer.is_old and buffer not in replaced:
            pairs += [(x, buffer) for x in group]
        for x, other in pairs:
            if x.old.buffer in written or other in written:
                cause = f"It makes {x.source} a view of another tensor, and writes to one of them."
                raise _refusal(cause, "Make that a copy.")
