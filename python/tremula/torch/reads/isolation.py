"""Tells whether some objects' code is unable to reach any state that a recorded call uses."""

import collections
import contextvars
import gc
import io
import logging
import random
import threading
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from tremula.torch.reads import disguises, flow, kinds, trust
from tremula.torch.reads.bytecode import codes_in, instructions_of
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import is_in_arguments

_MOST_OBJECTS = 300_000
_HOLDERS = (
    *(dict, list, set, collections.deque, types.CellType, contextvars.ContextVar, threading.local),
    *(np.ndarray, np.random.Generator, np.random.RandomState, random.Random),
)
_EXITS = {"exit", "_exit", "quit"}
TRAINED = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer
# Each logger leads to all the others, and a frame to the whole program.
_ENDS = io.IOBase, logging.Logger, types.FrameType, types.ModuleType, torch.Tensor, np.ndarray


class _Shared(Exception):
    pass


def _named_globals(snapshot: Snapshot, function: types.FunctionType) -> Iterable[Any]:
    items = function.__globals__
    namespace = snapshot.namespaces.get(id(items))
    for code in codes_in(function.__code__):
        for instruction in instructions_of(code):
            if not instruction.opname.endswith("_GLOBAL"):
                continue
            name, value = instruction.name, items.get(instruction.name, MISSING)
            if namespace and name in namespace.read | namespace.stored:
                is_assigned = name in namespace.stored or value is not namespace.given(name)
                is_data = name in namespace.stand_ins
                if is_assigned or is_data or instruction.opname != "LOAD_GLOBAL":
                    raise _Shared
            yield value
            if issubclass(type(value), types.ModuleType) and not trust.is_library_module(value):
                members = vars(value)
                yield from (members[name] for name in code.co_names if name in members)


def _held_by(snapshot: Snapshot, value: Any) -> Iterable[Any]:
    kind = disguises.real_type(value)
    if kind is types.FunctionType:
        parts = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        is_users = trust.of_code(value.__code__, value.__globals__) is trust.Trust.USER
        return [*parts, *_named_globals(snapshot, value)] if is_users else ()
    if issubclass(kind, type):
        is_users = kinds.is_patchable(value) and trust.is_from_users_file(value)
        return [*value.__bases__, *vars(value).values()] if is_users else ()
    if issubclass(kind, _ENDS) or (kind is dict and dict.__contains__(value, "__builtins__")):
        return ()
    return [kind, *gc.get_referents(value)]


def _is_used(snapshot: Snapshot, value: Any, slot_owners: set[int]) -> bool:
    kind = disguises.real_type(value)
    if issubclass(kind, TRAINED) or id(value) in slot_owners:
        return True
    if (node := snapshot.nodes.node_of(value)) is None:
        return False
    if issubclass(kind, torch.Tensor):
        return snapshot.tensors.is_written(value)
    namespace = snapshot.namespaces.get(id(value))
    is_state = issubclass(kind, _HOLDERS) and not (namespace and namespace.is_global)
    return is_state and not is_in_arguments(snapshot.nodes.sources[node])


def isolated_objects(snapshot: Snapshot, roots: Iterable[Any], own: Any = None) -> list[Any] | None:
    """All that the roots lead to, or None if the call uses some of that. `own` does not count."""
    slot_owners = {key[0] for key, slot in snapshot.slots.items() if not slot.is_fixed}
    pending, seen = list(roots), {id(own): own}
    try:
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.pop()
            if id(value) in seen or type(value) in (int, float, str):
                continue
            seen[id(value)] = value
            if _is_used(snapshot, value, slot_owners):
                return None
            pending += _held_by(snapshot, value)
    except _Shared:
        return None
    return None if pending else list(seen.values())


def _raises(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    """A warning that is raised tells of a misuse, which the data does not decide."""
    instructions = instructions_of(code)
    places = {k for k, x in enumerate(instructions) if x.opname == "RAISE_VARARGS" and x.arg}
    for place, instruction in enumerate(instructions if places else ()):
        kind = namespace.get(instruction.name) if instruction.opname == "LOAD_GLOBAL" else None
        is_warning = isinstance(kind, type) and issubclass(kind, Warning)
        if is_warning and (use := flow.use_of(code, place)):
            places.discard(use.place + 1)
    return bool(places) or not _EXITS.isdisjoint(code.co_names)


def may_raise(objects: list[Any], methods: Iterable[str]) -> bool:
    """Whether the methods, or the functions that they name in turn, raise or exit on purpose."""
    functions = collections.defaultdict(list)  # by their names, and whether they are setters
    setters = {id(x.fset) for x in objects if type(x) is property}
    for value in objects:
        is_function = type(value) is types.FunctionType
        if is_function and trust.of_code(value.__code__, value.__globals__) is trust.Trust.USER:
            functions[value.__name__, id(value) in setters].append(value)
    pending = [(name, False) for name in methods]
    while pending:
        for function in functions.pop(pending.pop(), ()):
            for code in codes_in(function.__code__):
                if _raises(code, function.__globals__):
                    return True
                pending += [(x.name, x.opname == "STORE_ATTR") for x in instructions_of(code)]
    return False
