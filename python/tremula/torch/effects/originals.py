"""After a recorded call, puts the user's own objects back where copies and views stood for them."""

import collections
import functools
import operator
from typing import Any

from tremula.torch.effects.changes import changed_keys
from tremula.torch.effects.objects import is_container, parts_of, recipe_of, tuple_like
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.snapshot import Snapshot

_DEPTH = 64  # which Python's stack can hold
_SHALLOW = 3  # where only functions were replaced, which few calls keep
_VALUES = frozenset((int, float, bool, str, type(None)))


class _Originals:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._seen: set[int] = set()

    def of(self, value: Any, depth: int) -> Any:
        """New objects are put right in place."""
        if id(value) in self._snapshot.replaced:
            return self._snapshot.replaced[id(value)][1]
        if type(value) in _VALUES or not depth:
            return value
        if issubclass(type(value), tuple):
            items = [self.of(item, depth - 1) for item in value]
            is_same = all(a is b for a, b in zip(items, value))
            return value if is_same else tuple_like(type(value), items)
        is_new = id(value) not in self._seen and self._snapshot.nodes.node_of(value) is None
        if is_new and (recipe := recipe_of(value)):
            new, parts = recipe
            originals = [self.of(part, depth - 1) for part in parts]
            return value if all(map(operator.is_, originals, parts)) else new(*originals)
        if is_new and is_container(value):
            self._seen.add(id(value))
            for put, key, held in parts_of(value):
                if (original := self.of(held, depth - 1)) is not held:
                    put(value, key, original)
        return self._snapshot.tensors.original(value)


def restore_originals(snapshot: Snapshot, result: Any) -> Any:
    """Gives the result, as the plain call would have."""
    has_views = snapshot.has_replaced_objects or snapshot.tensors.has_gates
    original = functools.partial(_Originals(snapshot).of, depth=_DEPTH if has_views else _SHALLOW)
    for namespace in snapshot.namespaces.values():
        items = namespace.items
        for key in () if namespace.is_class else changed_keys(namespace):
            if dict.__contains__(items, key):
                dict.__setitem__(items, key, original(dict.__getitem__(items, key)))
        for key, stand_in in namespace.stand_ins.items():
            if dict.get(items, key, MISSING) is stand_in:
                dict.__setitem__(items, key, namespace.before[key])
    for slot in snapshot.slots.values():
        now = slot_value(slot.owner, slot.name)
        if now is not slot.before and now is not MISSING and not slot.is_fixed:
            value = slot.before if now is slot.given else original(now)
            object.__setattr__(slot.owner, slot.name, value)
    for listed in snapshot.lists:
        befores = {id(given): before for given, before in zip(listed.given, listed.before)}
        for place, now in enumerate(list.copy(listed.items)):
            if (value := befores[id(now)] if id(now) in befores else original(now)) is not now:
                list.__setitem__(listed.items, place, value)
    for watch in snapshot.watched.watches.values():
        for place in range(-min(len(watch.appended), len(watch.container)), 0):
            watch.container[place] = original(watch.container[place])
    for queue in (x.value for x in snapshot.probes if type(x.value) is collections.deque):
        for place, now in enumerate(list(queue)):
            if (value := original(now)) is not now:
                queue[place] = value
    snapshot.tensors.close_gates()
    return original(result)
