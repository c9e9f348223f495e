"""Builds the guard of a call, from the objects that the call reaches.

A container is guarded whole once it is reached. An object is guarded by its type, and then by just
the attributes that the call reads, so that a trainer's step count or replay buffer does not matter.
"""

import collections
import gc
import inspect
import io
import operator
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tremula._engine import Check, Load
from tremula.torch import collectives
from tremula.torch.obstacles import Kind, Obstacles, OwnWork, Pause, Refusal
from tremula.torch.reads import disguises, kinds, trust, watched
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.reads.holders import Items, Namespace, Probe, Slot, slot_value
from tremula.torch.reads.identities import Identities
from tremula.torch.reads.scope import Scope
from tremula.torch.reads.sources import Argument, Attribute, Item, Source, Variable
from tremula.torch.reads.tensors import HeldTensors
from tremula.torch.tape.buffers import Buffers

_MOST_ARRAY_BYTES = 16 << 20
_MOST_CACHED_RESULTS = 256
_UNIQUE = type, types.ModuleType, torch.Generator


def _held_ids(value: Any) -> tuple[int, ...]:
    return tuple(map(id, gc.get_referents(value)))


def _unknown(source: Source, value: Any) -> Refusal:
    module = getattr(value if inspect.isroutine(value) else type(value), "__module__", "")
    if str(module).startswith("numpy.random"):
        cause = f"It uses NumPy's random numbers through {source}, which cannot be followed."
        return Refusal(Kind.RANDOMNESS, cause, "Use PyTorch's, or pass them in as a tensor.")
    if collectives.is_for_talking(value):
        return collectives.refusal(f"It uses {source}, which serves to talk to other processes.")
    cause = f"It uses {source}, a {type(value).__name__}, whose state cannot be followed."
    return Refusal(Kind.OBJECT, cause)


class Snapshot:
    def __init__(self, obstacles: Obstacles, pause: Pause, buffers: Buffers, scope: Scope) -> None:
        self._obstacles, self._pause, self.scope = obstacles, pause, scope
        self.buffers = buffers
        self.nodes = GuardBuilder()
        self.last_node: int | None = None  # whose object was reached last
        self.tensors = HeldTensors(self.nodes, buffers, self.reach)
        self.identities = Identities(self.nodes)
        self.watched = watched.WatchedContainers(
            self.nodes, self.noting, self.reach, self._read_watched, self.identities.note_lasting
        )
        self.namespaces: dict[int, Namespace] = {}  # by the dict's id
        self.slots: dict[tuple[int, str], Slot] = {}
        self.lists: list[Items] = []
        self.probes: list[Probe] = []
        self._caches: list[tuple[int, dict[Any, Any], list[Any]]] = []  # with their first keys
        # By id: the instances, each with its attributes as they were when it was reached.
        self.instances: dict[int, tuple[Any, dict[str, Any]]] = {}
        # Lists at these sources, or under these names, are likely to be only appended to.
        self.logs: set[Source] = set()
        self.appended_names: set[str] = set()
        self.replaced: dict[int, tuple[Any, Any]] = {}  # by id: a stand-in, and its original
        self.has_replaced_objects = False  # besides the libraries' functions
        # Told of each instance, class, module, function and generator, whose use must be watched.
        self.on_reach: Callable[[Any], None] = lambda _: None
        # Each is asked about a node's object of an unknown kind, and tells whether it follows that.
        self.followers: list[Callable[[int, Any], bool]] = []
        # Gives what stands in for a node's number or array, which it then guards, or else None.
        self.stand_in_for: Callable[[int, Any], Any] = lambda *_: None

    def noting(self) -> OwnWork:
        return OwnWork(self._obstacles, self._pause)

    def replace(self, original: Any, stand_in: Any) -> None:
        self.replaced[id(stand_in)] = stand_in, original
        self.has_replaced_objects = True

    def original(self, value: Any) -> Any:
        """What the plain call would have in its place."""
        pair = self.replaced.get(id(value))
        return pair[1] if pair else self.tensors.original(value)

    def root(self, value: Any, source: Source) -> None:
        if self.nodes.node_of(value) is None:
            self.reach(self.nodes.constant(value, source), value)

    def read_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives them as the call should get them."""
        nodes, source = self.nodes, Variable("the arguments")
        pair = nodes.elements(nodes.add(Load.Arguments, 0, None, source), tuple, 2, [source] * 2)
        places = nodes.elements(pair[0], tuple, len(args), map(Argument, range(len(args))))
        sources = (x for key in kwargs for x in (source, Argument(key)))
        entries = nodes.elements(pair[1], dict, len(kwargs), sources)
        for node, key in zip(entries[::2], kwargs):
            nodes.expect(node, Check.Equal, key)
        given = [
            self.reach(*x, True) for x in zip(places + entries[1::2], (*args, *kwargs.values()))
        ]
        return tuple(given[: len(args)]), dict(zip(kwargs, given[len(args) :]))

    def reach(self, node: int, value: Any, replaceable: bool = False) -> Any:
        """Guards the node's object. Gives it back, or what should stand in for it in this call."""
        if self.scope.is_strict:
            return self._reach(node, value, replaceable)
        with self._obstacles.catching(line=""):  # so that the object's siblings are still reached
            if self.scope.follows(value, self.nodes.sources[node]):
                return self._reach(node, value, replaceable)
        self.nodes.expect(node, Check.Is, value)
        return value

    def _reach(self, node: int, value: Any, replaceable: bool) -> Any:
        kind, self.last_node = disguises.real_type(value), node
        if kind is int:
            self.identities.note_lasting(value)
        if replaceable and (stand_in := self.stand_in_for(node, value)) is not None:
            return stand_in
        if value is None or kind is bool:  # the commonest come first
            self.nodes.expect(node, Check.Is, value)
        elif kind is str:
            self.nodes.expect(node, Check.Equal, value)
        elif kind is collections.OrderedDict or kind is dict:
            self._reach_mutable(node, value)
        elif kinds.is_stateless(value):
            self.nodes.expect(node, Check.Is, value)
            self._reach_stateless(node, value)
        elif issubclass(kind, kinds.VALUES):
            self._reach_value(node, value)
        elif issubclass(kind, _UNIQUE):
            self.nodes.expect(node, Check.Is, value)
            self._reach_unique(node, value)
        elif issubclass(kind, tuple) and (kind is not tuple or not self._is_watched(node, value)):
            return self._reach_tuple(node, value, replaceable)
        else:
            value = self.tensors.gate(value) if replaceable else value
            self._reach_mutable(node, value)
        return value

    def _reach_stateless(self, node: int, value: Any) -> None:
        if type(value) is types.BuiltinFunctionType:
            self.on_reach(value)
            if kinds.is_bound_to_state(value):
                owner = value.__self__
                self.reach(self.nodes.attribute(node, "__self__"), owner)
                self.watched.read_whole(owner)  # the method is past any hook
        elif issubclass(type(value), io.IOBase):
            self.nodes.expect(
                self.nodes.attribute(node, "closed"), Check.Equal, slot_value(value, "closed")
            )
        elif kinds.is_patchable(type(value)) and not trust.is_library_class(type(value)):
            self._reach_unique(node, value)

    def _reach_value(self, node: int, value: Any) -> None:
        kind = type(value)
        if kinds.is_patchable(kind) and not trust.is_library_class(kind):
            self.nodes.expect(node, Check.Is, value)
            self._reach_unique(node, value)
        else:
            self.nodes.expect(node, Check.Equal, value)

    def _reach_unique(self, node: int, value: Any) -> None:
        if self.nodes.node_of(value) is None:
            self.nodes.name(node, value)
            self.on_reach(value)

    def _reach_tuple(self, node: int, value: Any, replaceable: bool) -> Any:
        kind = type(value)
        is_plain = kinds.native_base(kind) is tuple and slot_value(value, "__dict__") is MISSING
        before = list(tuple.__iter__(value))
        items = self._reach_elements(node, kind, before, replaceable and is_plain)
        if kind is not tuple:
            self.root(kind, Variable(kind.__name__))
        if slot_value(value, "__dict__") is not MISSING:
            self.read_fixed(node, value, "__dict__")
        return tuple.__new__(kind, items) if any(map(operator.is_not, items, before)) else value

    def _is_watched(self, node: int, container: Any) -> bool:
        if id(container) in self.watched.watches:
            return True
        source = self.nodes.sources[node]
        if type(container) in (list, collections.deque) and (
            source in self.logs
            or (isinstance(source, Attribute | Variable) and source.name in self.appended_names)
        ):
            return True
        return type(container) in watched.KINDS and watched.is_large(container)

    def _reach_mutable(self, node: int, value: Any) -> None:
        kind: type = type(value)
        if not self.nodes.is_first(node, value, distinct=kind is not types.MethodType):
            if id(value) in self.namespaces:
                self.read_whole(self.namespaces[id(value)])
            return
        self.nodes.expect(node, Check.Type, kind)
        base = kinds.native_base(kind)
        if issubclass(kind, torch.Tensor):
            self.tensors.add(node, value)
        elif self._is_watched(node, value):
            self.watched.add(node, value)
        elif issubclass(kind, (dict, list)):
            self._read_container(node, value)
        elif base in kinds.WRAPPERS:
            for name in kinds.WRAPPERS[base]:
                self.read_fixed(node, value, name)
        elif base in kinds.PROBES:
            self.probe(node, value, kinds.PROBES[base])
        elif base is np.ndarray:
            self.read_array(node, value)
        elif base is kinds.CACHED_FUNCTION:
            self._reach_cache(node, value)
        elif base is types.FunctionType:
            self.read_fixed(node, value, "__code__")
            self.on_reach(value)
        elif base is not object:
            if any(follows(node, value) for follows in self.followers):
                return
            raise _unknown(self.nodes.sources[node], value)
        if kinds.is_patchable(kind) and base is threading.local:
            self.root(kind, Variable(kind.__name__))  # its own lookup takes no hooks
        elif kinds.is_patchable(kind):
            if not issubclass(kind, torch.Tensor) and type(own := _own_dict(value)) is dict:
                self.instances[id(value)] = value, dict(own)
            self.on_reach(value)

    def _read_container(self, node: int, container: Any, length: int | None = None) -> None:
        """A list's items from `length` on were appended by the call."""
        if isinstance(container, dict):
            self.read_whole(self._namespace(node, container))
            if isinstance(container, collections.defaultdict):
                self.read_fixed(node, container, "default_factory")
            return
        before = list.copy(container)[:length]
        items = Items(node, container, before, before)
        self.lists.append(items)
        items.given = self._reach_elements(node, type(container), before, True)
        if any(map(operator.is_not, items.given, before)):
            list.__setitem__(container, slice(len(before)), items.given)

    def _read_watched(self, watch: watched.Watch) -> None:
        node, container = watch.node, watch.container
        if watch.kind is tuple:
            self._reach_tuple(node, container, False)
        elif watch.kind is not collections.deque:
            self._read_container(node, container, watch.length)
        elif watch.appended:
            cause = f"It appends to the deque {self.nodes.sources[node]}, and reads it."
            raise Refusal(Kind.EFFECT, cause, "Return the value, and append it outside.")
        else:
            self.probe(node, container, kinds.PROBES[collections.deque])

    def _reach_elements(self, node: int, kind: type, items: list[Any], replaceable: bool) -> Any:
        sources = (Item(self.nodes.sources[node], k) for k in range(len(items)))
        nodes = self.nodes.elements(node, kind, len(items), sources)
        return [self.reach(own, item, replaceable) for own, item in zip(nodes, items)]

    def read_array(self, node: int, array: np.ndarray) -> None:
        if array.nbytes > _MOST_ARRAY_BYTES or array.dtype.hasobject:
            cause = f"It reads the NumPy array {self.nodes.sources[node]}."
            raise Refusal(Kind.OBJECT, cause, "Make that a tensor outside the function.")
        self.probe(node, array, kinds.array_contents)

    def probe(self, node: int, value: Any, question: Callable[[Any], Any]) -> None:
        answer = question(value)
        self.probes.append(Probe(node, value, question, answer))
        own = self.nodes.call(node, question)
        if type(answer) is tuple:
            self._reach_tuple(own, answer, False)
        else:
            self.reach(own, answer)

    def _reach_cache(self, node: int, function: Any) -> None:
        """What it gives without running is as much state as any global, and so are its keys."""
        self.nodes.expect(node, Check.Is, function)
        if not trust.has_users_code(function.__wrapped__):
            return
        self.read_fixed(node, function, "__wrapped__")
        source, held = self.nodes.sources[node], gc.get_referents(function)
        # Its keys and results come first. A bounded cache has them outside its dict too.
        *linked, cache = held[: next(k for k, x in enumerate(held) if x is function.__wrapped__)]
        if len(cache) > _MOST_CACHED_RESULTS:
            cause = f"It uses the cache of {source}, which has {len(cache)} results."
            raise Refusal(Kind.OBJECT, cause, "Pass it the result that it needs.")
        self._caches.append((own := self.nodes.constant(cache, source), cache, list(cache)))
        self.nodes.expect(own, Check.Size, None, len(cache))
        for key in cache:
            self.nodes.pin(cache, key, source)
        capacity = function.cache_parameters()["maxsize"]
        if len(cache) == capacity:  # a full one puts a new result into an old entry
            self.nodes.expect(self.nodes.call(node, _held_ids), Check.Equal, _held_ids(function))
        for part in linked if capacity is not None else (*cache, *cache.values()):
            if not issubclass(type(part), type) or kinds.is_patchable(part):
                self.root(part, Item(source, "cached"))

    def rule_out_filled_caches(self) -> None:
        """A program would not fill one, so a call that did must stand for no other."""
        for node, cache, keys in self._caches:
            if len(cache) != len(keys) or any(map(operator.is_not, cache, keys)):
                self.nodes.expect(node, Check.Is, MISSING)

    # Dicts and attributes.

    def _namespace(self, node: int, items: dict[Any, Any], before: Any = None) -> Namespace:
        if id(items) not in self.namespaces:
            before = dict(dict.items(items)) if before is None else before
            self.namespaces[id(items)] = Namespace(node, items, before)
        return self.namespaces[id(items)]

    def globals(self, items: dict[str, Any], source: Source) -> Namespace:
        """A module's or class's."""
        if self.nodes.node_of(items) is None:
            self.nodes.name(self.nodes.constant(items, source), items)
        self.watched.read_whole(items)
        namespace = self._namespace(self.nodes[items], items)
        namespace.is_global = True
        return namespace

    def attributes(self, owner: Any) -> Namespace | None:
        """Those in its own dict, if it has one."""
        items = _own_dict(owner)
        if items is MISSING:
            return None
        if isinstance(owner, types.ModuleType):
            return self.globals(items, Variable(str(items.get("__name__"))))
        if (id(owner), "__dict__") not in self.slots:
            base = self.nodes[owner]
            self.slots[id(owner), "__dict__"] = Slot(base, owner, "__dict__", items, items, True)
            node = self.nodes.add(Load.Attribute, base, "__dict__", self.nodes.sources[base])
            if not self.nodes.is_first(node, items):
                self.watched.read_whole(items)
            _, before = self.instances.pop(id(owner), (None, None))
            self._namespace(self.nodes[items], items, before).has_attributes = True
        return self.namespaces.get(id(items))

    def read(self, namespace: Namespace, key: str) -> None:
        if key in namespace.stored:
            namespace.read_back.add(key)
        elif not (namespace.is_whole or key in namespace.read):
            source = Attribute(self.nodes.sources[namespace.node], key)
            node = self.nodes.add(Load.Item, namespace.node, key, source)
            self._reach_entry(namespace, node, key)

    def pin(self, namespace: Namespace, key: str) -> None:
        """In place of `read`, for a global or a class's attribute whose identity says all."""
        if not (namespace.is_whole or key in namespace.read or key in namespace.stored):
            if namespace.items.get(key, MISSING) is not namespace.before[key]:
                self.read(namespace, key)
                return
            namespace.read.add(key)
            self.nodes.pin(namespace.items, key, Attribute(self.nodes.sources[namespace.node], key))

    def read_whole(self, namespace: Namespace) -> None:
        if namespace.is_whole:
            return
        node, keys = namespace.node, list(namespace.before)
        namespace.is_whole, source = True, self.nodes.sources[node]
        if not keys:  # as most of a layer's hooks
            self.nodes.expect(node, Check.Length, type(namespace.items), 0)
            return

        def source_of(place: int, key: Any) -> Source:
            if type(key) is not str:
                return Item(source, place)
            is_attribute = namespace.has_attributes or namespace.is_global
            return Attribute(source, key) if is_attribute else Item(source, key)

        sources = (x for pair in enumerate(keys) for x in (source, source_of(*pair)))
        nodes = self.nodes.elements(node, type(namespace.items), len(keys), sources)
        for key, key_node, value_node in zip(keys, nodes[::2], nodes[1::2]):
            self.reach(key_node, key)
            if key not in namespace.read:
                self._reach_entry(namespace, value_node, key)
        if isinstance(namespace.items, collections.OrderedDict) and len(keys) > 1:
            self.probe(node, namespace.items, kinds.own_order)

    def _reach_entry(self, namespace: Namespace, node: int, key: Any) -> None:
        namespace.read.add(key)
        value = namespace.before.get(key, MISSING)
        is_there = dict.get(namespace.items, key, MISSING) is value
        if (stand_in := self.reach(node, value, is_there and not namespace.is_class)) is not value:
            namespace.stand_in(key, stand_in)

    def read_fixed(self, base: int, owner: Any, name: str) -> None:
        """An attribute that calls seldom assign."""
        self._read_slot(base, owner, name, Attribute(self.nodes.sources[base], name), False)

    def read_slot(self, owner: Any, name: str, source: Source) -> None:
        self._read_slot(self.nodes[owner], owner, name, source, True)

    def _read_slot(
        self, base: int, owner: Any, name: str, source: Source, replaceable: bool
    ) -> None:
        if (id(owner), name) in self.slots:
            return
        before = slot_value(owner, name)
        slot = self.slots[id(owner), name] = Slot(
            base, owner, name, before, before, not replaceable
        )
        node = self.nodes.add(Load.Attribute, base, name, source)
        slot.given = self.reach(node, before, replaceable)
        if slot.given is not before:
            object.__setattr__(owner, name, slot.given)

    def read_closure(self, function: types.FunctionType) -> None:
        """All that it brings to a frame."""
        node, cells = self.nodes[function], function.__closure__ or ()
        for name in ("__defaults__", "__kwdefaults__"):
            self.read_fixed(node, function, name)
        self.nodes.expect(self.nodes.attribute(node, "__globals__"), Check.Is, function.__globals__)
        if cells:
            sources = list(map(Variable, function.__code__.co_freevars))
            closure = self.nodes.attribute(node, "__closure__")
            nodes = self.nodes.elements(closure, tuple, len(cells), sources)
            for own, cell, source in zip(nodes, cells, sources):
                if self.nodes.is_first(own, cell):
                    self.read_slot(cell, "cell_contents", source)


def _own_dict(owner: Any) -> Any:
    return slot_value(owner, "__dict__")
