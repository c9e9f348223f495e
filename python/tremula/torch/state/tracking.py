"""Makes any use of a module's tensors first fetch them from the store that writes them.

The module, its parameters and its buffers keep their identity and only change class, so optimizers
and references that were taken earlier stay valid.
"""

import contextlib
import copy
import copyreg
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.fallback import tensors_in
from tremula.torch.state.module_copy import named_tensors

# Reading these says nothing of the values.
_METADATA = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "dtype", "device", "requires_grad", "grad", "is_leaf")
    ),
    *(torch.Tensor.numel, torch.Tensor.size, torch.Tensor.dim, torch.Tensor.__hash__),
}
_NEW_PARAMETER = torch.nn.Parameter.__new__.__code__


class Trainer(Protocol):
    """An inference model that writes buffers is one too, for those."""

    _tracked: dict[int, Any]  # modules and tensors, by their ids

    def _update_host(self) -> bool:
        """Fetches the tensors if the host's are stale, and says whether they were."""

    def _note_use(self, registry: dict[str, Any], name: str) -> None:
        """A layer is about to give out this tensor."""

    def _between_calls(self) -> AbstractContextManager[Any]: ...


module_methods: dict[str, Callable[..., Any]] = {}  # further ones, for tracked modules
_trainers: dict[int, weakref.ref[Trainer]] = {}


def trainers_of(tracked: object) -> list[Trainer]:
    """The live ones. A tensor may have several, and a module one."""
    living = (reference() for reference in list(_trainers.values()))
    return [trainer for trainer in living if trainer and id(tracked) in trainer._tracked]


def refresh(tracked: object) -> None:
    for trainer in trainers_of(tracked):
        trainer._update_host()


def refresh_parts(module: torch.nn.Module) -> None:
    """Each may belong to another trainer."""
    for tensor in named_tensors(module).values():
        refresh(tensor)


class _Registry(dict[str, Any]):
    """A layer's parameters or buffers. Some functions, such as `torch.tensor`, call no hook, so a
    tensor is fetched as it is handed out."""

    def __getitem__(self, name: str) -> Any:
        for trainer in trainers_of(self.get(name)) if private.has_subclass_hooks() else ():
            trainer._update_host()
            if active.tracer is None:
                trainer._note_use(self, name)
        return super().__getitem__(name)

    def items(self) -> Any:
        for tensor in self.values() if private.has_subclass_hooks() else ():
            refresh(tensor)
        return super().items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(dict.items(self))


class _TensorHooks:
    _untracked_class: type

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with private.without_subclass_hooks():
            for tensor in () if function in _METADATA else tensors_in((args, kwargs)):
                refresh(tensor)
            result = function(*args, **(kwargs or {}))
        # nn.Parameter(x) insists that x.detach() is of x's class.
        if function is torch.Tensor.detach and sys._getframe(1).f_code is _NEW_PARAMETER:
            result.__class__ = cls
        return result

    def _untracked(self: Any) -> torch.Tensor:
        plain = private.make_subclass(self._untracked_class, self.detach(), self.requires_grad)
        vars(plain).update(vars(self))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._untracked().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._untracked(), memo)

    def __repr__(self) -> str:
        return repr(self._untracked())


class _ModuleHooks:
    _untracked_class: Any

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        refresh(self)
        return self._untracked_class.parameters(self, recurse)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        """All of its tensors are of one update, even while another thread trains."""
        with contextlib.ExitStack() as stack:
            for trainer in trainers_of(self):
                stack.enter_context(trainer._between_calls())
            if own := getattr(self._untracked_class, "__deepcopy__", None):
                return own(self, memo)
            twin = memo[id(self)] = object.__new__(self._untracked_class)
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
            return twin

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return copyreg._reconstructor, (self._untracked_class, object, None), self.__getstate__()  # type: ignore[attr-defined]


@functools.cache
def _tracked_class(original: type) -> type:
    hooks = _TensorHooks if issubclass(original, torch.Tensor) else _ModuleHooks
    # A single base, since a class can only be swapped for one with the same layout.
    members = {
        name: member
        for name, member in vars(hooks).items()
        if callable(member) or isinstance(member, classmethod)
    }
    names = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "_untracked_class": original,
    }
    if hooks is _ModuleHooks:
        members |= module_methods
    return type(original)(original.__name__, (original,), members | names)


def parts(module: torch.nn.Module) -> list[Any]:
    return [module, *named_tensors(module).values()]


def _set_registries(module: torch.nn.Module, old: type, new: type) -> None:
    for layer in module.modules():
        for name in private.MODULE_REGISTRIES[:2]:
            if type(registry := vars(layer).get(name)) is old:
                vars(layer)[name] = new(dict.items(registry))  # type: ignore[arg-type]


def track(modules: list[torch.nn.Module], trainer: Trainer, only: list[Any] | None = None) -> None:
    """In place of what the trainer tracked before: all parts of the modules, or `only` these."""
    key, old = id(trainer), trainer._tracked
    _trainers[key] = weakref.ref(trainer, lambda _: _trainers.pop(key, None))
    wanted = [part for module in modules for part in parts(module)] if only is None else only
    trainer._tracked = {id(x): x for x in wanted if not torch.nn.parameter.is_lazy(x)}
    for part in (*old.values(), *trainer._tracked.values()):
        update_class(part)
    for module in modules if wanted else ():
        _set_registries(module, dict, _Registry)


def update_class(part: Any) -> None:
    """Makes its class say whether any trainer tracks it."""
    original: Any = getattr(type(part), "_untracked_class", type(part))
    if trainers_of(part):
        part.__class__ = _tracked_class(original)
    elif original is not type(part):
        part.__class__ = original
    if isinstance(part, torch.nn.Module) and not any(map(trainers_of, parts(part))):
        _set_registries(part, _Registry, dict)
