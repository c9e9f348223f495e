"""Sees which attributes a call reads and writes, by temporary hooks on classes."""

import functools
import sys
import types
from collections.abc import Callable
from threading import get_ident  # by name, since its module may have these hooks
from typing import Any

import torch

import tremula._engine as _engine
from tremula.torch import private
from tremula.torch.obstacles import Kind, Pause, Refusal
from tremula.torch.reads import callers, trust
from tremula.torch.reads.classes import Classes
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.modules import Modules
from tremula.torch.reads.patches import Patches, WatchedModule
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Attribute

HOOKS = ("__getattribute__", "__setattr__", "__delattr__")
_SHOW_ALL = ("__dict__", "__reduce__", "__reduce_ex__", "__getstate__", "__dir__")
_MODULE_LOOKUPS = {getattr(torch.nn.Module, name).__code__ for name in ("__getattr__", *HOOKS[1:])}

_TENSOR_NAMES = frozenset(dir(torch.Tensor)) - {"__dict__"}
# They show a tensor's memory or history to code that no operator describes.
UNSEEN_USES = {
    *("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "apply_"),
    *("map_", "map2_", "__deepcopy__", "__reduce_ex__", "share_memory_", *private.TENSOR_SECRETS),
}
# They tell of a tensor what its form does not.
_STATE_PROPERTIES = {
    "retains_grad",
    "output_nr",
    private.BASE,
    *private.TENSOR_HOOKS,
    *private.GRAD_DTYPE,
}
_STATE_METHODS = {"storage_offset", "is_shared", "is_inference", private.IS_VIEW}
_HOOKING = {"register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
# A read of any other name that all tensors have needs no guard beside the tensor's own.
_HARMLESS_NAMES = set(_TENSOR_NAMES).difference(
    UNSEEN_USES,
    private.GRAD_NAMES,
    ("is_leaf", "grad_fn"),
    _STATE_PROPERTIES,
    _STATE_METHODS,
    _HOOKING,
)


def unseen_use(name: str) -> Refusal:
    return Refusal(Kind.TENSOR, f"It uses a tensor's {name}, which hides what is done with it.")


def _reader() -> types.FrameType:
    """The frame that an attribute's hook runs for."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


class Attributes:
    def __init__(
        self, snapshot: Snapshot, classes: Classes, modules: Modules, patches: Patches, pause: Pause
    ) -> None:
        self._snapshot, self._classes, self._modules = snapshot, classes, modules
        self._patches, self._pause = patches, pause
        self._thread: int | None = get_ident()
        self._patched: set[int] = set()
        self._instances: dict[int, Any] = {}
        self._unhooked_names: set[str] = set()
        # A tensor's `numpy` may be read if its call is then followed, which clears the refusal.
        self.expects_numpy = False
        self.pending_numpy: Refusal | None = None
        self._seen: dict[int, set[str]] = {}  # by the same ids: the names that need no more

    def watch(self, owner: Any) -> None:
        if id(owner) in self._instances:
            return
        self._instances[id(owner)], self._seen[id(owner)] = owner, set()
        if type(owner) is types.ModuleType:
            self._patches.watch_module(owner)
        self.patch(type(owner))
        lookup = self._classes.member(type(owner), "__getattribute__")
        is_users = type(lookup) is types.FunctionType and trust.has_users_code(lookup)
        if is_users and self._snapshot.scope.is_strict:
            self._on_read(owner, "__dict__")  # it can read any attribute unseen
        self._read_unhooked(owner, self._unhooked_names)

    def add_unhooked_names(self, names: frozenset[str]) -> None:
        """Those that code may use through `object`'s own methods, past the hooks."""
        new = names - self._unhooked_names
        self._unhooked_names |= new
        for owner in list(self._instances.values()):
            self._read_unhooked(owner, new)

    def _read_unhooked(self, owner: Any, names: Any) -> None:
        if not issubclass(type(owner), torch.Tensor | types.ModuleType):
            for name in sorted(names):
                self._on_read(owner, name)

    def patch(self, kind: type) -> None:
        if id(kind) in self._patched:
            return
        self._patched.add(id(kind))
        if kind is not WatchedModule:
            self._classes.add(kind)
        get, assign, delete = (self._original(kind, name) for name in HOOKS)
        on_read: Callable[[Any, str], None] = self._on_read
        if issubclass(kind, torch.Tensor):
            on_read = self._on_tensor_read
        elif issubclass(kind, types.ModuleType):
            on_read = self._on_module_read
        __getattribute__ = _engine.read_hook(
            self._pause,
            self._seen,
            UNSEEN_USES if issubclass(kind, torch.Tensor) else set(),
            functools.partial(self._note, on_read),
            kind,
            get_of_kind=self._classes.member(kind, HOOKS[0]),
            get_of_subclass=get,
            noted_of_none=_HARMLESS_NAMES if issubclass(kind, torch.Tensor) else set(),
        )

        def __setattr__(owner: Any, name: str, value: Any) -> None:
            self._note(self._before_write, owner, name)
            assign(owner, name, value)
            self._note(self._after_write, owner, name)

        def __delattr__(owner: Any, name: str) -> None:
            self._note(on_read, owner, name)
            delete(owner, name)

        for name, hook in zip(HOOKS, (__getattribute__, __setattr__, __delattr__)):
            self._patches.replace(kind, name, hook)

    def _original(self, kind: Any, name: str) -> Callable[..., Any]:
        """A subclass inherits the hook, and may have other bases that come next."""
        own, inherited = self._classes.own_member(kind, name), self._classes.member(kind, name)
        if own is not MISSING:
            return own

        def call(owner: Any, *args: Any) -> Any:
            if type(owner) is kind or not issubclass(type(owner), kind):
                return inherited(owner, *args)
            return getattr(super(kind, owner), name)(*args)

        return call

    def close(self) -> None:
        self._thread = None

    def release(self) -> None:
        self._instances.clear()
        self._seen.clear()

    def _note(self, handler: Callable[[Any, str], None], owner: Any, name: str) -> None:
        if self._pause.depth or get_ident() != self._thread:
            return
        with self._pause:  # at once, since the profile function would see each step
            is_tensors = name in UNSEEN_USES and issubclass(type(owner), torch.Tensor)
            if id(owner) not in self._instances and not is_tensors:
                return
            scope = self._snapshot.scope
            if scope.is_strict or scope.counts_read(owner, name, _reader()):
                with self._snapshot.noting():
                    handler(owner, name)

    def _on_tensor_read(self, tensor: torch.Tensor, name: str) -> None:
        tensors = self._snapshot.tensors
        if name == "numpy" and self.expects_numpy and not self.pending_numpy:
            self.pending_numpy = unseen_use(name)
            return
        if name in UNSEEN_USES:
            raise unseen_use(name)
        if (held := tensors.get(tensor)) is None:
            self._seen[id(tensor)].add(name)
            return
        if name in private.GRAD_NAMES:
            tensors.read_grad(held)
            if held.grad_fn is not None:
                tensors.read_property(held, "retains_grad")
                if tensors.original(tensor).retains_grad:
                    raise Refusal(Kind.AUTOGRAD, "It reads a gradient that was retained outside.")
        elif name in ("is_leaf", "grad_fn"):
            tensors.read_property(held, "is_leaf")
        elif name in _STATE_PROPERTIES:
            tensors.read_property(held, name)
        elif name in _STATE_METHODS:
            tensors.read_method(held, name)
        elif name in _HOOKING:
            raise Refusal(Kind.AUTOGRAD, "It adds a hook to a tensor that outlives the call.")
        elif name not in _TENSOR_NAMES:
            original = tensors.original(tensor)
            if original is tensor or not original.is_leaf:  # then it had no attributes to hide
                self._on_read(tensor, name)
        self._seen[id(tensor)].add(name)

    def _on_module_read(self, module: types.ModuleType, name: str) -> None:
        if not trust.is_library_module(module) and self._snapshot.nodes.node_of(module) is not None:
            self._on_read(module, name)
            return
        reader = _reader()
        is_followed = trust.of_code(reader.f_code, reader.f_globals) in trust.FOLLOWED
        if module is sys and callers.is_plain_request(reader.f_code, name):
            self._modules.read_attribute(module, name, is_followed=False)  # its call will be seen
        elif self._modules.read_attribute(module, name, is_followed):
            self._seen[id(module)].add(name)

    def _on_read(self, owner: Any, name: str) -> None:
        snapshot, kind = self._snapshot, type(owner)
        own = snapshot.attributes(owner)
        if name in _SHOW_ALL and own and _reader().f_code in _MODULE_LOOKUPS:
            for registry in private.MODULE_REGISTRIES:
                snapshot.read(own, registry)
            return
        self._seen[id(owner)].add(name)
        if name in _SHOW_ALL:
            if own:
                snapshot.read_whole(own)
            return
        if own:
            snapshot.read(own, name)
        inherited = self._classes.member(kind, name)
        if type(inherited) is types.MemberDescriptorType and not issubclass(kind, types.ModuleType):
            snapshot.read_slot(owner, name, Attribute(snapshot.nodes.source_of(owner), name))
        elif not own or name not in own.before or hasattr(type(inherited), "__set__"):
            self._classes.read(kind, name)

    def _before_write(self, owner: Any, name: str) -> None:
        kind = type(owner)
        if issubclass(kind, torch.Tensor) and name in _TENSOR_NAMES:
            self._on_tensor_read(owner, name)
            if name not in ("data", "requires_grad", *private.GRAD_NAMES):
                raise Refusal(Kind.EFFECT, f"It sets a tensor's {name}.")
        elif name == "__class__":
            raise Refusal(Kind.EFFECT, "It changes an object's class.")
        elif issubclass(kind, types.ModuleType) and trust.is_library_module(owner):
            self._modules.read_attribute(owner, name, is_followed=False)
        elif self._snapshot.nodes.node_of(owner) is None:
            return
        elif hasattr(type(self._classes.member(kind, name)), "__set__"):
            self._on_read(owner, name)
        else:
            self._snapshot.attributes(owner)

    def _after_write(self, owner: Any, name: str) -> None:
        is_module = issubclass(type(owner), types.ModuleType)
        if self._snapshot.nodes.node_of(owner) is None or (
            name in _TENSOR_NAMES and (issubclass(type(owner), torch.Tensor))
        ):
            return
        if is_module and trust.is_library_module(owner):
            return
        own = self._snapshot.attributes(owner)
        if own and name in own.items and name not in own.read:
            own.stored.add(name)
