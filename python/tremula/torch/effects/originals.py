"""After a recorded call, puts the user's own objects back where copies and views stood for them."""

import collections
from typing import Any

from tremula.torch.effects.arrays import Arrays
from tremula.torch.effects.changes import changed_keys
from tremula.torch.effects.objects import is_container, parts_of, tuple_like
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.snapshot import Snapshot


class _Originals:
    def __init__(self, snapshot: Snapshot, arrays: Arrays) -> None:
        self._snapshot, self._arrays = snapshot, arrays
        self._has_views = bool(arrays.originals) or snapshot.tensors.has_gates
        self._seen: set[int] = set()

    def of(self, value: Any) -> Any:
        """New objects are put right in place."""
        if not self._has_views:
            return value
        if id(value) in self._arrays.originals:
            return self._arrays.originals[id(value)][1]
        if issubclass(type(value), tuple):
            items = list(map(self.of, value))
            is_same = all(a is b for a, b in zip(items, value))
            return value if is_same else tuple_like(type(value), items)
        is_new = id(value) not in self._seen and self._snapshot.nodes.node_of(value) is None
        if is_new and is_container(value):
            self._seen.add(id(value))
            for put, key, held in parts_of(value):
                if (original := self.of(held)) is not held:
                    put(value, key, original)
        return self._snapshot.tensors.original(value)


def restore_originals(snapshot: Snapshot, arrays: Arrays, result: Any) -> Any:
    """Gives the result, as the plain call would have."""
    original = _Originals(snapshot, arrays).of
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
    return original(result)
