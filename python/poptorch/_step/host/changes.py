"""What a capture has changed in Python's places, and what each change means for later calls."""

import collections
import enum
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from poptorch._step.host import journal, trees
from poptorch._step.host.numbers import is_stand_in
from poptorch._step.host.trees import Entries, Path
from poptorch._step.places import Place
from poptorch._step.reads import Reads
from tremula.torch import private, structures
from tremula.torch.capture.tracer import Tracer
from tremula.torch.private import FakeTensor
from tremula.torch.reads.guards import MISSING


class Fate(enum.Enum):
    REPEATED = enum.auto()  # by a script, for each micro-batch
    LEFT = enum.auto()  # a cache is filled, or something only logs
    UNDONE = enum.auto()  # a cache of what the program computes by itself


class Edit(NamedTuple):
    """Of a container."""

    path: Path
    container: Any
    before: Entries

    def is_append(self) -> bool:
        if type(self.container) not in trees.LISTS:
            return False
        old, now = [id(x) for _, x in self.before], list(map(id, self.container))
        is_full = len(now) == getattr(self.container, "maxlen", None)
        starts = range(len(old) + 1) if is_full else [0]
        return any(now[: len(old) - start] == old[start:] for start in starts)


class Change(NamedTuple):
    place: Place
    before: Any
    last: Any
    is_read: bool  # before it was assigned
    edits: list[Edit]
    old: list[Any]  # all that the place led to, containers included
    new: list[Any]  # the leaves that it did not lead to

    def undo(self) -> None:
        if self.last is not self.before:
            self.place.set(self.before)
        for edit in self.edits:
            journal.refill(edit.container, edit.before)


def walk(
    path: Path, value: Any, entries_of: Callable[[Any], Entries | None] = trees.entries
) -> Iterator[tuple[Path, Any, Entries | None]]:
    items = entries_of(value) if len(path) <= trees.DEEPEST else None
    yield path, value, items
    for key, item in items or ():
        yield from walk((*path, key), item, entries_of)


def _is_pytorchs_own(place: Place) -> bool:
    name = place.name
    is_registry = name in private.MODULE_REGISTRIES or str(name).endswith("_hooks")
    return is_registry or name == "training" or not place.can_be_set


def find(reads: Reads, is_involved: Callable[[Any], bool]) -> Iterator[Change]:
    """A place also counts if it leads to an object that `is_involved`."""
    for place, before, last, is_read in reads.firsts.values():
        if _is_pytorchs_own(place):
            continue
        nodes = list(
            walk((place.key,), before, reads.entries_before if is_read else lambda _: None)
        )
        edits = [
            Edit(path, value, items)
            for path, value, items in nodes
            if items is not None and not trees.are_identical(items, trees.entries(value) or [])
        ]
        old = [value for _, value, _ in nodes]
        is_assigned = last is not before or (not is_read and type(before) in trees.PLAIN)
        if edits or is_assigned or any(map(is_involved, old)):
            known = set(map(id, old))
            leaves = (x for _, x, items in walk((place.key,), last) if items is None)
            new = [x for x in leaves if id(x) not in known and x is not MISSING]
            yield Change(place, before, last, is_read, edits, old, new)


class Judge:
    def __init__(
        self, tracer: Tracer, reads: Reads, is_fixed: Callable[[torch.Tensor], bool]
    ) -> None:
        """`is_fixed` says whether a computed tensor is the same at each call."""
        self._tracer, self._reads, self._is_fixed = tracer, reads, is_fixed
        self.used = {id(x) for x in tracer.reals()}
        self.written = {id(x) for x in tracer.written_literals()}

    def _new_tensors(self, change: Change) -> list[torch.Tensor]:
        fresh = [x for x in change.new if not self._reads.has_reached(x)]
        return structures.tensors_of(fresh)

    def computed_in(self, change: Change) -> list[torch.Tensor]:
        return list(filter(self._is_computed, self._new_tensors(change)))

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is not FakeTensor:
            return id(tensor) in self.written
        return tensor not in self._tracer.storages or not self._tracer.is_constant(tensor)

    def _is_cast(self, old: torch.Tensor, new: list[torch.Tensor]) -> bool:
        """As by `self.mask = self.mask.to(x.dtype)`, which a second call would not change."""
        data = self._tracer.constant_of(new[0]) if len(new) == 1 else None
        return data is not None and torch.equal(data, old.to(data.dtype))

    def _varies(self, change: Change) -> bool:
        computed = self.computed_in(change)
        if any(id(x) in self.written for x in change.old) or any(map(is_stand_in, change.new)):
            return True
        if computed and not (change.is_read and all(map(self._is_fixed, computed))):
            return True
        present = {id(x) for _, x, _ in walk((None,), change.last)}
        replaced = [x for x in change.old if id(x) in self.used and id(x) not in present]
        replaced = [x for x in replaced if self._reads.has_reached(x) and change.is_read]
        return any(not self._is_cast(x, self._new_tensors(change)) for x in replaced)

    def _only_logs(self, change: Change) -> bool:
        """Outside the module, and with nothing in it that changes."""
        is_appended = change.last is change.before and all(map(Edit.is_append, change.edits))
        return bool(change.edits) and is_appended and not self._reads.is_layers(change.place)

    def _has_new_object(self, change: Change) -> bool:
        objects = (x for x in change.new if type(x) not in trees.PLAIN)
        return change.is_read and not all(map(self._reads.has_reached, objects))

    def fates(self, changes: list[Change]) -> list[Fate]:
        """An object that gains a constant tensor fills a cache, and its flags belong to that."""
        varies = list(map(self._varies, changes))
        caches: dict[int, list[Change]] = collections.defaultdict(list)
        for change, is_varying in zip(changes, varies):
            if not is_varying and self._new_tensors(change):
                caches[id(change.place.holder)].append(change)

        def fate(change: Change, is_varying: bool) -> Fate:
            if is_varying:
                return Fate.REPEATED
            if any(type(x) is weakref.ref for x in change.new):  # to tensors of this capture
                return Fate.UNDONE
            if self._only_logs(change):
                return Fate.LEFT
            fills = caches.get(id(change.place.holder), [])
            is_counter = self._reads.is_added_to(change.place) and not self._new_tensors(change)
            if fills and not is_counter:
                return Fate.UNDONE if any(map(self.computed_in, fills)) else Fate.LEFT
            return Fate.LEFT if self._has_new_object(change) else Fate.REPEATED

        return list(map(fate, changes, varies))
