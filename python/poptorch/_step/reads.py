"""Runs the tracker of reads during a capture, and lists the places that it has found."""

import builtins
import collections
import contextlib
import functools
import gc
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from poptorch._step.host import trees
from poptorch._step.host.trees import Entries
from poptorch._step.places import Key, Place
from poptorch._step.scope import Settings, is_users_class, is_users_function
from tremula.errors import is_users_module
from tremula.torch import private
from tremula.torch.obstacles import Obstacles, Pause
from tremula.torch.reads import kinds
from tremula.torch.reads.frames import can_see_frames
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import Namespace
from tremula.torch.reads.sources import Attribute, Item, Source, Variable
from tremula.torch.reads.tracker import Tracker
from tremula.torch.tape.buffers import Buffers

_Found = Iterator[tuple[Place, Any]]  # each with its value before the capture
_FUNCTION_PARTS = "__defaults__", "__kwdefaults__"


class First(NamedTuple):
    place: Place
    value: Any  # before the capture
    last: Any  # as `forward` left it, while the capture's own patches were still there
    is_read: bool  # before it was assigned


def all_attributes(module: torch.nn.Module) -> list[Place]:
    """For a graph that was not captured here."""
    return [
        Place(vars(layer), name, Attribute(Variable(path), name))
        for path, layer in module.named_modules()
        for name in vars(layer)
    ]


def _is_special(name: Any) -> bool:
    return not isinstance(name, str) or name.startswith("__")


def _among(names: frozenset[str], items: dict[str, Any]) -> tuple[str, ...]:
    return tuple(filter(names.__contains__, items))


class Reads:
    """No obstacle matters here: there is no plain call to fall back to."""

    def __init__(self) -> None:
        self.places: list[Place] = []  # that the program depends on
        self.firsts: dict[Key, First] = {}  # of all that were read or assigned
        self._scope, self.pause = Settings(), Pause()
        self.pause.depth = 1
        self._tracker = Tracker(Obstacles(), self.pause, Buffers(), self._scope)
        self._snapshot = self._tracker.snapshot
        self._scope.appended_names = self._snapshot.appended_names
        self.shadows, self.patches = self._tracker.frames.shadows, self._tracker.patches
        self.generators, self.mappings = self._scope.generators, self._scope.mappings
        self._contents: dict[int, Entries] = {}  # of containers before the capture, by their ids
        self._layers: set[int] = set()  # by the ids of their dicts

    def has_reached(self, value: Any) -> bool:
        """Whether it is older than the capture."""
        return id(value) in self._scope.reached

    def is_added_to(self, place: Place) -> bool:
        return getattr(place.source, "name", None) in self._scope.appended_names

    def is_layers(self, place: Place) -> bool:
        return id(place.holder) in self._layers

    def entries_before(self, value: Any) -> Entries | None:
        return trees.entries(value) if trees.is_tuple(value) else self._contents.get(id(value))

    def written_arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """With their first values."""
        return [(x, old) for x, old in self._scope.arrays.values() if x.tobytes() != old.tobytes()]

    def advanced_counts(self) -> list[Source]:
        return [source for count, before, source in self._scope.counts if repr(count) != before]

    def release(self) -> None:
        """Lets go of the objects that `forward` has reached."""
        scope = self._scope
        for table in (self.firsts, self._contents, scope.reached, scope.logs, scope.arrays):
            table.clear()

    @contextlib.contextmanager
    def recording(self, module: torch.nn.Module, loss: Any, mappings: list[Any]) -> Iterator[None]:
        """Of the `mappings`, it only notes which attributes are read."""
        collects, sees_frames = gc.isenabled(), can_see_frames()
        self._tracker.frames.assumes_all_run = not sees_frames
        gc.disable()  # or other objects' finalizers would seem to be part of `forward`
        try:
            with private.without_function_hooks():
                for path, layer in module.named_modules():
                    self._snapshot.root(layer, Variable(path))
                    self._layers.add(id(vars(layer)))
                self._snapshot.root(loss, Variable("loss"))
                for mapping in mappings:
                    self._watch_mapping(mapping)
            with self._tracker.watching() if sees_frames else self.pause.lifted():
                yield
        finally:
            self._tracker.stop()
            if collects:
                gc.enable()
            with private.without_function_hooks():
                self._collect()
            self._tracker.release()
            del self._tracker, self._snapshot

    def _watch_mapping(self, mapping: Any) -> None:
        """If it takes no hooks, all of its attributes count as read."""
        is_followed = self._scope.follows(mapping, Variable("an argument"))
        is_seen = is_followed and kinds.is_patchable(type(mapping))
        self.mappings[id(mapping)] = set() if is_seen else set(vars(mapping))
        self._snapshot.on_reach(mapping)

    def _collect(self) -> None:
        for found in (self._attributes(), self._globals(), self._members(), self._slots()):
            for place, first in found:
                self.firsts[place.key] = First(place, first, place.get(), True)
                if not self._scope.is_log(first, place.source):
                    self.places.append(place)
        self._collect_contents()
        for node, value, question, _ in self._snapshot.probes:
            source = self._snapshot.nodes.sources[node]
            is_own_variable = isinstance(source, Item) and str(source.key).startswith("TREMULA_")
            if not is_own_variable:
                self.places.append(Place(value, question, source))

    def _collect_contents(self) -> None:
        snapshot, contents = self._snapshot, self._contents
        for key, namespace in snapshot.namespaces.items():
            if namespace.is_whole and not namespace.is_global:
                contents[key] = list(namespace.before.items())
        for _, mapping, question, keys in snapshot.probes:
            if question is kinds.own_order and keys is not True and id(mapping) in contents:
                contents[id(mapping)].sort(key=lambda entry: keys.index(entry[0]))
        contents |= {id(x.items): list(enumerate(x.before)) for x in snapshot.lists}
        queues = (x for x in snapshot.probes if type(x.value) is collections.deque)
        contents |= {id(x.value): list(enumerate(x.answer[1:])) for x in queues}
        contents |= {key: list(enumerate(items)) for key, items in self._scope.logs.items()}

    def _entries(self, holder: Any, namespace: Namespace, base: Source, names: Any) -> _Found:
        for name in sorted(name for name in names if not _is_special(name)):
            yield Place(holder, name, Attribute(base, name)), namespace.before.get(name, MISSING)

    def _attributes(self) -> _Found:
        snapshot, spelled = self._snapshot, frozenset(self._tracker.classes.names)
        for slot in snapshot.slots.values():
            namespace = snapshot.namespaces.get(id(slot.before))
            if slot.name != "__dict__" or namespace is None:
                continue
            kind, items, base = type(slot.owner), namespace.items, snapshot.nodes.sources[slot.node]
            if kind is types.FunctionType and not is_users_function(slot.owner):
                continue
            names = [x for x in namespace.read if x in items or self._may_be_set(slot.owner, x)]
            if type(self._tracker.classes.member(kind, "__getattribute__")) is types.FunctionType:
                names += items.keys() & self._scope.strings  # it may have a table of aliases
            yield from self._entries(items, namespace, base, names)
            added = items.keys() - namespace.before.keys()
            for place, first in self._entries(items, namespace, base, namespace.stored | added):
                self.firsts.setdefault(place.key, First(place, first, place.get(), False))
            if namespace.is_whole and kind is not types.FunctionType:
                # No hook sees the reads of a SimpleNamespace, so the names in the code must do.
                is_unhooked = kind is types.SimpleNamespace
                keys = functools.partial(_among, spelled) if is_unhooked else tuple
                yield Place(items, keys, base), MISSING

    def _may_be_set(self, owner: Any, name: str) -> bool:
        """Whether an attribute that the instance lacks is worth a check in each call."""
        items, member = vars(owner), self._tracker.classes.member(type(owner), name)
        if any(name in items.get(registry, ()) for registry in private.MODULE_REGISTRIES):
            return False
        is_librarys_method = type(member) is types.FunctionType and not is_users_function(member)
        return name == "forward" or not (is_librarys_method or type(member) is property)

    def _globals(self) -> _Found:
        for namespace in self._snapshot.namespaces.values():
            items, base = namespace.items, self._snapshot.nodes.sources[namespace.node]
            if not namespace.is_global or namespace.is_class:
                continue
            if is_users_module(str(items.get("__name__", ""))):
                names = [x for x in namespace.read if x in items or not hasattr(builtins, x)]
                yield from self._entries(items, namespace, base, names)

    def _members(self) -> _Found:
        """A class's attribute that is added later hides the one that it inherited."""
        classes = self._tracker.classes
        followed = {kind: x for kind, x in classes.followed().items() if is_users_class(kind)}
        for kind, namespace in followed.items():
            names = {
                name for base in kind.__mro__ if base in followed for name in followed[base].read
            }
            if kind not in self._scope.named_classes:  # the hooks have seen any computed name
                names &= classes.names
            yield from self._entries(kind, namespace, Variable(kind.__name__), names)

    def _slots(self) -> _Found:
        functions = list(filter(is_users_function, self._scope.functions))
        cells = {id(cell) for function in functions for cell in function.__closure__ or ()}
        for slot in self._snapshot.slots.values():
            owner, name, base = slot.owner, slot.name, self._snapshot.nodes.sources[slot.node]
            if type(owner) is types.CellType:
                if id(owner) in cells:
                    yield Place(owner, name, base), slot.before
            elif (
                not slot.is_fixed
                or (name in _FUNCTION_PARTS and slot.before and is_users_function(owner))
                or (type(owner) is functools.partial and name != "func")
            ):
                yield Place(owner, name, Attribute(base, name)), slot.before
