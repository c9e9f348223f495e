"""Makes changes to Python's state, and takes them back if the call fails or was only a trial."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from poptorch._step.host import generators, trees
from poptorch._step.host.trees import Entries, Tree
from poptorch._step.places import Place


def refill(container: Any, items: Entries) -> None:
    base = trees.base_of(container)
    base.clear(container)
    if base in trees.DICTS:
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        base.extend(container, [value for _, value in items])


def _shorten(items: list[Any], length: int) -> None:
    del items[length:]


class Journal:
    def __init__(self) -> None:
        self._undoers: list[Callable[[], None]] = []

    def mark(self) -> int:
        return len(self._undoers)

    def undo(self, mark: int = 0) -> None:
        while len(self._undoers) > mark:
            self._undoers.pop()()

    def set(self, place: Place, value: Any) -> None:
        self._undoers.append(functools.partial(place.set, place.get()))
        place.set(value)

    def note_contents(self, container: Any) -> None:
        self._undoers.append(functools.partial(refill, container, trees.entries(container) or []))

    def note_states(self, sources: Iterable[Any]) -> None:
        """Of generators and arrays."""
        for source in sources:
            state = generators.state_of(source)
            self._undoers.append(functools.partial(generators.set_state, source, state))

    def extend(self, log: Any, items: list[Any]) -> None:
        if type(log) is list:
            self._undoers.append(functools.partial(_shorten, log, len(log)))
        else:
            self.note_contents(log)
        log.extend(items)

    def replace(self, tree: Tree, values: dict[int, Any]) -> None:
        """Of these nodes. The tuples that are made for that are added to `values`."""
        for number in range(max(values, default=-1), -1, -1):
            if number not in values:
                continue
            _, path, parent = tree.nodes[number]
            if isinstance(parent, Place):
                self.set(parent, values[number])
            elif trees.is_tuple(holder := values.get(parent, tree.nodes[parent].value)):
                items = dict(enumerate(holder)) | {path[-1]: values[number]}
                values[parent] = trees.container_like(holder, list(items.items()))
            else:
                put = functools.partial(trees.base_of(holder).__setitem__, holder, path[-1])
                self._undoers.append(functools.partial(put, tree.nodes[number].value))
                put(values[number])
