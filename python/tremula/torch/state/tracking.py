"""Makes any use of a module's tensors first fetch them from the store that trains them.

The module, its parameters and its buffers keep their identity and only change class, so optimizers
and references that were taken earlier stay valid.
"""

import copy
import copyreg
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from tremula.torch import private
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


class Trainer(Protocol):
    def _update_host(self) -> bool:
        """Fetches the tensors if the host's are stale, and says whether they were."""


module_methods: dict[str, Callable[..., Any]] = {}  # further ones, for tracked modules
# By the id of what they track.
_trainers: weakref.WeakValueDictionary[int, Trainer] = weakref.WeakValueDictionary()


def trainer_of(tracked: object) -> Trainer | None:
    """The live one that tracks this module or tensor."""
    return _trainers.get(id(tracked)) if hasattr(type(tracked), "_untracked_class") else None


def refresh(tracked: object) -> None:
    if trainer := trainer_of(tracked):
        trainer._update_host()


def refresh_parts(module: torch.nn.Module) -> None:
    """Each may belong to another trainer."""
    for tensor in named_tensors(module).values():
        refresh(tensor)


class _TensorHooks:
    _untracked_class: type

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with private.without_subclass_hooks():
            for tensor in () if function in _METADATA else tensors_in((args, kwargs)):
                refresh(tensor)
            return function(*args, **(kwargs or {}))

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


def track(module: torch.nn.Module, trainer: Trainer) -> None:
    for part in parts(module):
        if not torch.nn.parameter.is_lazy(part):
            _trainers[id(part)] = trainer
            track_again(part)


def track_again(part: Any) -> None:
    if id(part) in _trainers and not hasattr(type(part), "_untracked_class"):
        part.__class__ = _tracked_class(part.__class__)


def untrack(module: torch.nn.Module) -> None:
    for part in parts(module):
        part.__class__ = getattr(type(part), "_untracked_class", type(part))
        _trainers.pop(id(part), None)
