"""The temporary changes to classes and modules that let a call be followed."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from tremula.torch.reads import disguises
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import slot_value


class WatchedModule(types.ModuleType):
    """ModuleType itself takes no hooks."""

    __slots__ = ()
    __class__ = property(lambda _: types.ModuleType)  # type: ignore[assignment]


WatchedModule.__name__ = "module"  # for Python's messages


def _own_value(owner: Any, name: str) -> Any:
    items = vars(owner) if issubclass(type(owner), type) else slot_value(owner, "__dict__")
    return items.get(name, MISSING)


def _written_in_c(metaclass: type, name: str) -> Any:
    """That is not always `type`'s, as for pybind11's classes."""
    methods = (vars(base).get(name) for base in metaclass.__mro__)
    return next(x for x in methods if type(x) is types.WrapperDescriptorType)


def _put(owner: Any, name: str, value: Any) -> None:
    """Past any hooks of the owner's class."""
    if not issubclass(type(owner), type):
        slot_value(owner, "__dict__")[name] = value
    elif value is MISSING:
        _written_in_c(type(owner), "__delattr__")(owner, name)
    else:
        _written_in_c(type(owner), "__setattr__")(owner, name, value)


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []  # with the original and the replacement
        self._modules: list[types.ModuleType] = []
        self._are_over = False

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if not self._are_over:
            self._made.append((owner, name, _own_value(owner, name), value))
            _put(owner, name, value)

    def watch_module(self, module: types.ModuleType) -> None:
        if not self._are_over:
            self._modules.append(module)
            disguises.disguise(module, WatchedModule)

    def undo(self) -> None:
        self._take_off()
        self._made, self._modules, self._are_over = [], [], True

    def _take_off(self) -> None:
        for owner, name, original, value in reversed(self._made):
            if _own_value(owner, name) is value:
                _put(owner, name, original)
        for module in self._modules:
            disguises.reveal(module)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For an import, which might keep what it finds."""
        self._take_off()
        made, modules, self._made, self._modules = self._made, self._modules, [], []
        try:
            yield
        finally:
            for owner, name, _, value in made:
                self.replace(owner, name, value)
            for module in modules:
                if type(module) is types.ModuleType:
                    self.watch_module(module)
