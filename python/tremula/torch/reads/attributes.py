"""Sees which attributes a recorded call reads and writes, by temporary hooks on classes."""

import gc
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.obstacles import Kind, Obstacles, Pause
from tremula.torch.reads import purity
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import Namespace
from tremula.torch.reads.snapshot import Snapshot

HOOKS = ("__getattribute__", "__setattr__", "__delattr__")
_SHOW_ALL = ("__dict__", "__reduce__", "__reduce_ex__", "__getstate__")
_MODULE_LOOKUPS = {getattr(torch.nn.Module, name).__code__ for name in ("__getattr__", *HOOKS[1:])}
# They show a tensor's memory or history to code that no operator describes.
_UNSEEN_USES = {
    *("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "apply_"),
    *("map_", "__deepcopy__", "__reduce_ex__", private.VERSION),
}
_TENSOR_NAMES = frozenset(dir(torch.Tensor)) - {"__dict__"}


class _WatchedModule(types.ModuleType):
    """ModuleType itself takes no hooks."""


class Attributes:
    def __init__(self, snapshot: Snapshot, obstacles: Obstacles, pause: Pause) -> None:
        self._snapshot, self._obstacles, self._pause = snapshot, obstacles, pause
        self._thread: int | None = threading.get_ident()
        self._classes: dict[type, Namespace] = {}
        self._patched: set[type] = set()
        self._modules: list[types.ModuleType] = []
        self._names: set[str] = set()  # in the code that has run
        self._seen: set[tuple[int, str]] = set()

    def watch(self, value: Any) -> None:
        if isinstance(value, type):
            self._add_class(value)
            return
        if issubclass(type(value), types.ModuleType):
            if purity.is_trusted(value.__name__):
                return
            if type(value) is types.ModuleType:
                value.__class__ = _WatchedModule
                self._modules.append(value)
        self.patch(type(value))
        own_lookup = self._lookup(type(value), "__getattribute__")
        if isinstance(own_lookup, types.FunctionType) and (own := self._snapshot.attributes(value)):
            self._snapshot.read_whole(own)  # it can read any of them unseen

    def add_names(self, names: set[str]) -> None:
        """No hook sees what is read from a class or through `super()`, so its name must do."""
        new = names - self._names
        self._names |= new
        for kind in list(self._classes):
            self._read_class(kind, new)

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and purity.is_patchable(base):
                (items,) = gc.get_referents(vars(base))
                namespace = self._classes[base] = self._snapshot.globals(items, base.__name__)
                namespace.is_class = True
                special = {
                    n
                    for n, x in items.items()
                    if n.startswith("__") and isinstance(x, types.FunctionType)
                }
                self._read_class(base, self._names | special)

    def _read_class(self, kind: type, names: set[str]) -> None:
        namespace = self._classes[kind]
        if not purity.is_trusted(kind.__module__):
            for name in sorted(names & namespace.before.keys() - {"__dict__", "__annotations__"}):
                self._snapshot.read(namespace, name)

    def _lookup(self, kind: type, name: str) -> Any:
        """As it was without the hooks."""
        namespaces = (
            self._classes[b].before if b in self._classes else vars(b) for b in kind.__mro__
        )
        return next((items[name] for items in namespaces if name in items), MISSING)

    def patch(self, kind: type) -> None:
        if kind in self._patched:
            return
        self._add_class(kind)
        get, assign, delete = (self._lookup(kind, name) for name in HOOKS)
        is_tensor = issubclass(kind, torch.Tensor)

        def __getattribute__(owner: Any, name: str) -> Any:
            if not self._pause.depth:
                self._note(self._on_tensor_read if is_tensor else self._on_read, owner, name)
            return get(owner, name)

        def __setattr__(owner: Any, name: str, value: Any) -> None:
            self._note(self._before_write, owner, name)
            assign(owner, name, value)
            self._note(self._after_write, owner, name)

        def __delattr__(owner: Any, name: str) -> None:
            self._note(self._on_tensor_read if is_tensor else self._on_read, owner, name)
            delete(owner, name)

        for name, hook in zip(HOOKS, (__getattribute__, __setattr__, __delattr__)):
            type.__setattr__(kind, name, hook)
        self._patched.add(kind)

    def close(self) -> None:
        self._thread = None
        for kind in self._patched:
            for name in HOOKS:
                if name in self._classes[kind].before:
                    type.__setattr__(kind, name, self._classes[kind].before[name])
                else:
                    type.__delattr__(kind, name)
        for module in self._modules:
            module.__class__ = types.ModuleType

    def _note(self, handler: Callable[[Any, str], None], owner: Any, name: str) -> None:
        if self._pause.depth or threading.get_ident() != self._thread:
            return
        is_known = self._snapshot.nodes.node_of(owner) is not None
        if (is_known and (id(owner), name) not in self._seen) or name in _UNSEEN_USES:
            with self._pause, private.unrecorded(), self._obstacles.catching():
                handler(owner, name)

    def _on_tensor_read(self, tensor: torch.Tensor, name: str) -> None:
        tensors = self._snapshot.tensors
        if name in _UNSEEN_USES:
            self._obstacles.add(
                Kind.TENSOR, f"It uses a tensor's {name}, which hides what is done with it."
            )
        elif held := tensors.get(tensor):
            if name in private.GRAD_NAMES:
                tensors.read_grad(held)
            elif name in ("is_leaf", "grad_fn"):
                tensors.read_property(held, "is_leaf")
            elif name == "storage_offset":
                tensors.read_method(held, name)
            elif name in ("register_hook", "register_post_accumulate_grad_hook", "retain_grad"):
                self._obstacles.add(
                    Kind.TENSOR, "It adds a hook to a tensor that outlives the call."
                )
            elif name not in _TENSOR_NAMES and tensors.original(tensor) is tensor:
                self._on_read(tensor, name)
            self._seen.add((id(tensor), name))

    def _on_read(self, owner: Any, name: str) -> None:
        snapshot = self._snapshot
        if snapshot.nodes.node_of(owner) is None:
            return
        own = snapshot.attributes(owner)
        if name in _SHOW_ALL and own:
            if sys._getframe(3).f_code in _MODULE_LOOKUPS:
                for registry in private.MODULE_REGISTRIES:
                    snapshot.read(own, registry)
            else:
                snapshot.read_whole(own)
            return
        if own:
            snapshot.read(own, name)
        inherited = self._lookup(type(owner), name)
        is_module = issubclass(type(owner), types.ModuleType)
        if isinstance(inherited, types.MemberDescriptorType) and not is_module:
            snapshot.read_slot(owner, name, f"{snapshot.nodes.paths[snapshot.nodes[owner]]}.{name}")
        elif not own or name not in own.before or hasattr(inherited, "__set__"):
            for base in type(owner).__mro__:
                if base in self._classes and name != "__class__":
                    snapshot.read(self._classes[base], name)
                    if name in self._classes[base].before:
                        break
        if name == "param_groups" and own and issubclass(type(owner), torch.optim.Optimizer):
            self._unfuse(own)
        self._seen.add((id(owner), name))

    def _unfuse(self, optimizer: Namespace) -> None:
        """The plain form of its step has the same state, and operators that can be lowered."""
        for group in optimizer.before.get("param_groups", ()):
            if group.get("fused"):
                self._snapshot.namespaces[id(group)].stand_in("fused", False)
        if optimizer.before.get(private.FUSES_UNSCALING):
            self._snapshot.read(optimizer, private.FUSES_UNSCALING)
            optimizer.stand_in(private.FUSES_UNSCALING, False)

    def _before_write(self, owner: Any, name: str) -> None:
        if issubclass(type(owner), torch.Tensor) and name in _TENSOR_NAMES:
            self._on_tensor_read(owner, name)
        elif self._lookup(type(owner), name) is not MISSING and hasattr(
            self._lookup(type(owner), name), "__set__"
        ):
            self._on_read(owner, name)
        elif self._snapshot.nodes.node_of(owner) is not None:
            self._snapshot.attributes(owner)

    def _after_write(self, owner: Any, name: str) -> None:
        own = (
            self._snapshot.attributes(owner)
            if self._snapshot.nodes.node_of(owner) is not None
            else None
        )
        if own and name in own.items and name not in own.read:
            own.stored.add(name)
