"""Builds the guard of a recorded call, from the objects that the call reaches.

A container is guarded whole once it is reached. An object is guarded by its type, and then by just
the attributes that the call reads, so that a trainer's step count or replay buffer does not matter.
"""

import collections
import contextvars
import functools
import gc
import hashlib
import operator
import re
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tremula._engine import Check, Load
from tremula.torch.effects import arrays
from tremula.torch.effects.numbers import Numbers
from tremula.torch.obstacles import Kind, Obstacles
from tremula.torch.reads import purity
from tremula.torch.reads.guards import MISSING, GuardBuilder
from tremula.torch.reads.holders import Items, Log, Namespace, Slot, slot_value
from tremula.torch.reads.tensors import HeldTensors
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.recorder import Recorder

_MOST_ELEMENTS = 50_000  # of one container
_MOST_ARRAY_BYTES = 16 << 20
_CACHED_FUNCTION = type(functools.cache(id))

# The objects that only wrap others, with the attributes that hold those.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    types.SimpleNamespace: ("__dict__",),
}


def _contents(array: np.ndarray) -> bytes:
    return f"{array.shape}{array.strides}{array.dtype.str}".encode() + array.tobytes()


def _order(mapping: collections.OrderedDict[Any, Any]) -> bool | tuple[Any, ...]:
    """It is not always that of the dict below."""
    keys = tuple(collections.OrderedDict.keys(mapping))
    return all(map(operator.is_, keys, dict.keys(mapping))) or keys


# For the objects that can only be asked what they hold.
_PROBES: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys((set, frozenset, collections.deque), tuple),
    types.MappingProxyType: lambda mapping: tuple(mapping.items()),
    weakref.ref: lambda reference: (reference(),),
    contextvars.ContextVar: lambda variable: (variable.get(MISSING),),
    threading.local: lambda local: tuple(vars(local).items()),
}


class Snapshot:
    def __init__(
        self,
        recorder: Recorder,
        numbers: Numbers,
        obstacles: Obstacles,
        layers: dict[int, str],
        varies: Callable[[str, Any], bool],
        gates_leaves: bool,
    ) -> None:
        """`varies` says whether the number or array at a path has been seen to change."""
        self._recorder, self._numbers, self._obstacles = recorder, numbers, obstacles
        self._layers, self._varies = layers, varies
        self._gates, self._gates_leaves = torch.is_grad_enabled(), gates_leaves
        self.nodes = GuardBuilder()
        self.tensors = HeldTensors(self.nodes, recorder, self.reach)
        self.namespaces: dict[int, Namespace] = {}  # by the dict's id
        self.slots: dict[tuple[int, str], Slot] = {}
        self.logs: dict[int, Log] = {}  # by the list's id
        self.appended_names: set[str] = set()  # in the code that has run; see `bytecode.Names`
        self.read_names: set[str] = set()
        self.lists: list[Items] = []
        self.probes: list[tuple[int, functools.partial[Any], Any]] = []  # node, question and answer
        self._in_optimizers: tuple[str, ...] = ()  # where numbers are data from the start
        self._attributes: dict[int, Namespace] = {}  # by the owner's id
        # Told of each instance, class, module and function, whose use must be watched.
        self.on_reach: Callable[[Any], None] = lambda _: None

    def root(self, value: Any, path: str) -> None:
        if self.nodes.node_of(value) is None:
            self.reach(self.nodes.add(Load.Constant, 0, value, path), value)

    def reach(self, node: int, value: Any, replaceable: bool = False) -> Any:
        """Guards the node's object. Gives it back, or what should stand in for it in this call."""
        kind, path = type(value), self.nodes.paths[node]
        if (
            replaceable
            and kind in (float, int, np.float64)
            and (path.startswith(self._in_optimizers) or self._varies(path, value))
        ):
            self.nodes.expect(node, Check.Type, kind)
            return self._numbers.source(value if kind is int else float(value), node)
        if replaceable and kind is np.ndarray and (array := self._as_data(node, value)) is not None:
            return array
        if purity.is_stateless(value):
            self.nodes.expect(node, Check.Is, value)
            owner = value.__self__ if kind is types.BuiltinFunctionType else None
            if isinstance(owner, dict | list | set | collections.deque | torch.Tensor | np.ndarray):
                self.reach(self.nodes.attribute(node, "__self__"), owner)
        elif issubclass(kind, purity.VALUES):
            self.nodes.expect(node, Check.Equal, value)
        elif issubclass(kind, tuple):
            items = self._reach_elements(
                node, value, replaceable and purity.native_base(kind) is tuple
            )
            if any(map(operator.is_not, items, value)):
                return tuple.__new__(kind, items)
        elif issubclass(kind, type | types.ModuleType | torch.Generator):
            self._reach_unique(node, value)
        else:
            if replaceable and self._needs_gate(value):
                value = self.tensors.gate(value)
            self._reach_mutable(node, value)
        return value

    def _as_data(self, node: int, array: np.ndarray) -> arrays.Array | None:
        path, tensor = self.nodes.paths[node], arrays.as_tensor(array)
        if (
            tensor is None
            or self.nodes.node_of(array) is not None
            or array.nbytes > _MOST_ARRAY_BYTES
        ):
            return None
        if not self._varies(path, hashlib.sha256(array.tobytes()).digest()):
            return None

        @functools.cache
        def guard_contents() -> None:
            with self._recorder.noting():
                self.probe(node, array, _contents)

        stand_in = arrays.Array(array, tensor, guard_contents)
        self.nodes.expect(node, Check.Type, np.ndarray)
        self.nodes.name(node, stand_in)
        self.reach(self.nodes.add(Load.Call, node, arrays.as_tensor, path), tensor)
        return stand_in

    def _needs_gate(self, value: Any) -> bool:
        is_differentiable = self._gates and isinstance(value, torch.Tensor) and value.requires_grad
        return is_differentiable and is_plain(value) and (self._gates_leaves or not value.is_leaf)

    def _reach_unique(self, node: int, value: Any) -> None:
        self.nodes.expect(node, Check.Is, value)
        if self.nodes.node_of(value) is None:
            self.nodes.name(node, value)
            if isinstance(value, torch.Generator):
                self._recorder.generators.add(value)
            else:
                self.on_reach(value)

    def _reach_mutable(self, node: int, value: Any) -> None:
        kind: type = type(value)
        path = self.nodes.paths[node]
        if not self.nodes.is_first(node, value, distinct=kind is not types.MethodType):
            if id(value) in self.logs:
                self.read_names.add(self.logs[id(value)].name)  # under another name
            if id(value) in self.namespaces:
                self.read_whole(self.namespaces[id(value)])
            return
        self.nodes.expect(node, Check.Type, kind)
        base, name = purity.native_base(kind), path.rpartition(".")[2]
        if issubclass(kind, torch.Tensor):
            self.tensors.add(node, value)
        elif issubclass(kind, dict):
            self.read_whole(self._namespace(node, value))
        elif kind is list and name in self.appended_names and name not in self.read_names:
            self.logs[id(value)] = Log(node, value, name, len(value))
        elif issubclass(kind, list):
            before = list.copy(value)
            self.lists.append(
                items := Items(node, value, before, self._reach_elements(node, value, True))
            )
            if any(map(operator.is_not, items.given, before)):
                list.__setitem__(value, slice(None), items.given)
        elif base in _WRAPPERS:
            self._reach_wrapper(node, value, _WRAPPERS[base])
        elif base in _PROBES:
            self.probe(node, value, _PROBES[base])
        elif base is np.ndarray and value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
            self.probe(node, value, _contents)
        elif base is np.ndarray:
            self._obstacles.add(
                Kind.OBJECT,
                f"It reads the NumPy array {path}. Make that a tensor outside the function.",
            )
        elif base is _CACHED_FUNCTION:
            self._reach_cache(node, value)
        elif base is types.FunctionType:
            self.read_fixed(node, value, "__code__")
            self.on_reach(value)
        elif base is not object:
            self._obstacles.add(
                Kind.OBJECT, f"It uses {path}, a {kind.__name__}, whose state cannot be followed."
            )
        if issubclass(kind, torch.optim.Optimizer):
            self._in_optimizers += (f"{path}.param_groups[", f"{path}.state[")
        if issubclass(kind, torch.nn.Module):
            self._layers[id(value)] = re.sub(r"\._modules\['(\w+)'\]", r".\1", path)
        if purity.is_patchable(kind) and base is not threading.local:
            self.on_reach(value)

    def _is_too_long(self, node: int, length: int) -> bool:
        if length > _MOST_ELEMENTS:
            self._obstacles.add(
                Kind.OBJECT,
                f"It reads {self.nodes.paths[node]}, which has over {_MOST_ELEMENTS} items. "
                "Pass it just those that it needs.",
            )
        return length > _MOST_ELEMENTS

    def _reach_elements(self, node: int, container: Any, replaceable: bool) -> list[Any]:
        items = list((list if isinstance(container, list) else tuple).__iter__(container))
        if self._is_too_long(node, len(items)):
            return items
        paths = (f"{self.nodes.paths[node]}[{k}]" for k in range(len(items)))
        nodes = self.nodes.elements(node, type(container), len(items), paths)
        return [self.reach(own, item, replaceable) for own, item in zip(nodes, items)]

    def _reach_wrapper(self, node: int, wrapper: Any, names: tuple[str, ...]) -> None:
        wrapped, *_ = [self.read_fixed(node, wrapper, name) for name in names]
        # C calls this one, so no event would show it.
        if isinstance(wrapped, types.BuiltinFunctionType) and not purity.is_pure(wrapped):
            self._obstacles.add(Kind.OBJECT, f"It calls {wrapped.__name__}().")

    def probe(self, node: int, value: Any, question: Callable[[Any], Any]) -> None:
        answer = question(value)
        self.probes.append((node, functools.partial(question, value), answer))
        self.reach(self.nodes.add(Load.Call, node, question, self.nodes.paths[node]), answer)

    def _reach_cache(self, node: int, function: Any) -> None:
        """What it gives without running is as much state as any global."""
        self.nodes.expect(node, Check.Is, function)
        if purity.is_trusted(function.__module__):
            return
        self.read_fixed(node, function, "__wrapped__")
        for held in gc.get_referents(function):
            for result in held.values() if isinstance(held, dict) else [held]:
                if (isinstance(result, dict | list) and result is not held) or purity.is_patchable(
                    type(result)
                ):
                    self.root(result, f"{self.nodes.paths[node]}()")

    # Dicts and attributes.

    def _namespace(self, node: int, items: dict[Any, Any]) -> Namespace:
        if id(items) not in self.namespaces:
            self.namespaces[id(items)] = Namespace(node, items, dict(dict.items(items)))
        return self.namespaces[id(items)]

    def globals(self, items: dict[str, Any], path: str) -> Namespace:
        """A module's or class's."""
        if self.nodes.node_of(items) is None:
            self.nodes.name(self.nodes.add(Load.Constant, 0, items, path), items)
        namespace = self._namespace(self.nodes[items], items)
        namespace.is_global = True
        return namespace

    def attributes(self, owner: Any) -> Namespace | None:
        """Those in its own dict, if it has one."""
        if id(owner) not in self._attributes:
            items, source = slot_value(owner, "__dict__"), self.nodes[owner]
            if items is MISSING:
                return None
            if isinstance(owner, types.ModuleType):
                return self.globals(items, items["__name__"])
            node = self.nodes.add(Load.Attribute, source, "__dict__", self.nodes.paths[source])
            self.nodes.is_first(node, items)
            self._attributes[id(owner)] = self._namespace(self.nodes[items], items)
        return self._attributes[id(owner)]

    def read(self, namespace: Namespace, key: str) -> None:
        if not (namespace.is_whole or key in namespace.read or key in namespace.stored):
            path = f"{self.nodes.paths[namespace.node]}.{key}".lstrip(".")
            self._reach_entry(namespace, self.nodes.add(Load.Item, namespace.node, key, path), key)

    def read_whole(self, namespace: Namespace) -> None:
        node, keys = namespace.node, list(namespace.before)
        if namespace.is_whole or self._is_too_long(node, len(keys)):
            return
        namespace.is_whole, path = True, self.nodes.paths[node]
        labels = (repr(key) if type(key) is str else place for place, key in enumerate(keys))
        paths = (p for label in labels for p in (path, f"{path}[{label}]"))
        nodes = self.nodes.elements(node, type(namespace.items), len(keys), paths)
        for key, key_node, value_node in zip(keys, nodes[::2], nodes[1::2]):
            self.reach(key_node, key)
            if key not in namespace.read:
                self._reach_entry(namespace, value_node, key)
        if isinstance(namespace.items, collections.OrderedDict) and len(keys) > 1:
            self.probe(node, namespace.items, _order)

    def _reach_entry(self, namespace: Namespace, node: int, key: Any) -> None:
        namespace.read.add(key)
        value = namespace.before.get(key, MISSING)
        replaceable = not namespace.is_class and dict.get(namespace.items, key, MISSING) is value
        if (stand_in := self.reach(node, value, replaceable)) is not value:
            namespace.stand_in(key, stand_in)

    def read_fixed(self, source: int, owner: Any, name: str) -> Any:
        """An attribute that calls do not assign."""
        return self.reach(self.nodes.attribute(source, name), slot_value(owner, name))

    def read_slot(self, owner: Any, name: str, path: str) -> None:
        if (id(owner), name) in self.slots:
            return
        source, before = self.nodes[owner], slot_value(owner, name)
        slot = self.slots[id(owner), name] = Slot(source, owner, name, before, before)
        slot.given = self.reach(self.nodes.add(Load.Attribute, source, name, path), before, True)
        if slot.given is not before:
            object.__setattr__(owner, name, slot.given)

    def read_closure(self, function: types.FunctionType) -> None:
        """All that it brings to a frame."""
        node, cells = self.nodes[function], function.__closure__ or ()
        for name in ("__defaults__", "__kwdefaults__"):
            self.read_fixed(node, function, name)
        self.nodes.expect(self.nodes.attribute(node, "__globals__"), Check.Is, function.__globals__)
        if cells:
            names, closure = (
                function.__code__.co_freevars,
                self.nodes.attribute(node, "__closure__"),
            )
            for own, cell, name in zip(
                self.nodes.elements(closure, tuple, len(cells), names), cells, names
            ):
                if self.nodes.is_first(own, cell):
                    self.read_slot(cell, "cell_contents", name)
