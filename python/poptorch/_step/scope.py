"""Which of the objects that `forward` reaches hold settings, and so are followed."""

import argparse
import collections
import contextvars
import itertools
import types
from typing import Any

import numpy as np
import torch

from poptorch._step.host import generators
from tremula.errors import is_users, is_users_module
from tremula.torch import private, structures
from tremula.torch.reads import kinds, trust, watched
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.scope import Scope
from tremula.torch.reads.sources import Attribute, Source, Variable
from tremula.torch.reads.trust import Trust

_OWN_PACKAGES = "tremula", "tremula_hooks", "poptorch", "popdist", "lightning_graphcore"
_MOST_CLASSES = 16
_CONTAINERS = dict, list, tuple, set, frozenset, collections.deque
_HOLDERS = (
    *(torch.nn.Module, argparse.Namespace, types.FunctionType, kinds.CACHED_FUNCTION),
    *(types.MappingProxyType, contextvars.ContextVar, *kinds.WRAPPERS),
)


def _is_own(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _OWN_PACKAGES


def _is_registry(container: Any) -> bool:
    """A library lists its classes in one, which grows with each import."""
    items = dict.values(container) if isinstance(container, dict) else container
    return len(container) > _MOST_CLASSES and all(issubclass(type(x), type) for x in items)


def _leads_nowhere(items: dict[Any, Any], source: Source) -> bool:
    """Each layer has several such dicts, so it saves time to pass them by."""
    name = source.name if isinstance(source, Attribute) else ""
    return name in private.MODULE_REGISTRIES[:2] or (name.endswith("_hooks") and not items)


def is_users_class(kind: type) -> bool:
    return is_users_module(str(kind.__module__))


def _is_users_record(kind: type) -> bool:
    return is_users_class(kind) and structures.is_record(kind)


def is_users_function(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return False
    return is_users_module(str(value.__globals__.get("__name__", "")))


def _has_own_base(kind: type) -> bool:
    return any(_is_own(base.__module__) for base in kind.__mro__)


class Settings(Scope):
    """Leaves out what changes at each step and is no input: trainers, loggers, queues and logs."""

    is_strict = False

    def __init__(self) -> None:
        self.appended_names: set[str] = set()  # as in `name.append(x)` or `name += 1`
        self.named_classes: set[type] = set()  # those that code holds, and not just an instance
        self.functions: list[types.FunctionType] = []  # all that were reached
        self.strings: set[str] = set()  # the same
        self.reached: dict[int, Any] = {}  # by id
        self.logs: dict[int, list[Any]] = {}  # with their first items
        self.generators: dict[int, tuple[Any, Any]] = {}  # with their first states
        self.arrays: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # with their first values
        self.counts: list[tuple[Any, str, Source]] = []  # of itertools, as they first were
        self.mappings: dict[int, set[str]] = {}  # among the arguments, with the attributes read
        self._searched_layers: set[int] = set()  # for a weight or a child, which is done very often

    def is_log(self, value: Any, source: Source) -> bool:
        is_named = isinstance(source, Attribute | Variable) and source.name in self.appended_names
        return is_named and type(value) in (list, collections.deque)

    def _note(self, value: Any, source: Source) -> None:
        self.reached[id(value)] = value
        if self.is_log(value, source):
            self.logs[id(value)] = list(value)
        elif generators.is_generator(value):
            self.generators[id(value)] = value, generators.state_of(value)
        elif type(value) is np.ndarray and value.dtype.kind in "biuf" and value.flags.writeable:
            self.arrays[id(value)] = value, value.copy()
        elif type(value) is itertools.count:
            self.counts.append((value, repr(value), source))

    def follows(self, value: Any, source: Source) -> bool:
        kind = type(value)
        if kind is str:
            self.strings.add(value)
        if kind in (int, float, bool, str, type(None)):
            return False
        if id(value) not in self.reached:
            self._note(value, source)
        if issubclass(kind, dict) and _leads_nowhere(value, source):
            return False
        if issubclass(kind, _CONTAINERS):
            # The tracker would give these two another type, which the tracer does not expect.
            is_watched = self.is_log(value, source) or watched.is_large(value)
            return not is_watched and not _is_registry(value)
        if issubclass(kind, types.ModuleType):
            name = slot_value(value, "__dict__").get("__name__")
            return is_users_module(str(name)) and not trust.is_library_module(value)
        if issubclass(kind, type):
            self.named_classes.update(value.__mro__)
            return is_users_class(value)
        if kind is types.FunctionType:
            self.functions.append(value)
        return issubclass(kind, _HOLDERS) or _is_users_record(kind)

    def counts_read(self, owner: Any, name: str, reader: types.FrameType) -> bool:
        if id(owner) in self.mappings:
            self.mappings[id(owner)].add(name)
            return False
        module_name = str(reader.f_globals.get("__name__"))
        is_layer = issubclass(type(owner), torch.nn.Module)
        if is_layer and reader.f_code.co_name == "__hash__":
            return False  # `modules()` hashes each layer, and a metric's hash reads its totals
        if is_layer and name == "__dict__" and module_name == torch.nn.Module.__module__:
            is_first = id(owner) not in self._searched_layers
            self._searched_layers.add(id(owner))
            return is_first
        if is_layer and name == "__dict__":  # which would make a setting of each of its counters
            return is_users(reader)
        return not (is_layer and _is_own(module_name)) or _has_own_base(type(owner))

    def trust_in(self, code: types.CodeType, namespace: dict[str, Any]) -> Trust:
        """A library's wrappers are still looked into, since they lead to the user's functions."""
        level = trust.of_code(code, namespace)
        if level is Trust.OWN:
            return level
        is_followed = level is Trust.USER and is_users_module(str(namespace.get("__name__", "")))
        return Trust.USER if is_followed else Trust.LIBRARY
