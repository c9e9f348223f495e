"""What a recorded call changed in Python's objects, as changes that later calls can make."""

import collections
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tremula.torch.effects.templates import without_stand_ins
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.attributes import HOOKS
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import Namespace, slot_value
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.tensors import HeldTensor
from tremula.torch.tape.recorder import Recorder


class Change(NamedTuple):
    """`make(object of node, key, value)` brings it about."""

    make: Callable[[Any, Any, Any], None]
    node: int
    key: Any
    value: Any


def _set_item(items: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(items, collections.OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(items, key, value)
    elif dict.__contains__(items, key):
        base.__delitem__(items, key)


def _set_elements(items: list[Any], _: Any, values: tuple[Any, ...]) -> None:
    list.__setitem__(items, slice(None), values)


def _append(items: list[Any], _: Any, values: tuple[Any, ...]) -> None:
    items.extend(values)


def _changed_keys(namespace: Namespace) -> list[Any]:
    now = dict(dict.items(namespace.items))
    keys = [*now, *(key for key in namespace.before if key not in now)]
    if namespace.is_class:
        keys = [key for key in keys if key not in HOOKS]
    if namespace.is_global and not namespace.is_whole:
        keys = [key for key in keys if key in namespace.read or key in namespace.stored]
    return [
        k for k in keys if k in namespace.stored or now.get(k, MISSING) is not namespace.given(k)
    ]


def _changes_to_dict(namespace: Namespace, path: str) -> list[Change]:
    keys = _changed_keys(namespace)
    for key in keys:
        is_seen = namespace.is_whole or key in namespace.read or key in namespace.stored
        if namespace.is_class or not is_seen:
            raise Refusal(Kind.EFFECT, f"It changes {path}.{key}.")
    kept = [key for key in namespace.before if dict.__contains__(namespace.items, key)]
    if namespace.is_whole and not all(map(operator.is_, kept, dict.keys(namespace.items))):
        raise Refusal(Kind.EFFECT, f"It reorders {path}.")
    return [
        Change(_set_item, namespace.node, k, dict.get(namespace.items, k, MISSING)) for k in keys
    ]


def _changes_to_tensor(held: HeldTensor, recorder: Recorder, path: str) -> list[Change]:
    tensor, changes = held.tensor, []
    if tensor.grad_fn is not held.grad_fn:
        raise Refusal(
            Kind.EFFECT,
            f"It writes to {path} in place, and autograd follows that. Write to a copy, or under "
            "torch.no_grad().",
        )
    if recorder.view_of(tensor) != held.view:
        changes.append(Change(setattr, held.node, "data", tensor.detach()))
    if tensor.requires_grad != held.requires_grad:
        changes.append(Change(setattr, held.node, "requires_grad", tensor.requires_grad))
    if held.grad is not MISSING and tensor.grad is not held.grad:
        changes.append(Change(setattr, held.node, "grad", tensor.grad))
    return changes


def _are_same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_are_same, a, b))
    return a is b or (not isinstance(a, torch.Tensor) and type(a) is type(b) and bool(a == b))


def find_changes(snapshot: Snapshot, recorder: Recorder) -> list[Change]:
    paths, changes = snapshot.nodes.paths, []
    for node, question, answer in snapshot.probes:
        if not _are_same(question(), answer):
            raise Refusal(Kind.EFFECT, f"It changes {paths[node]}.")
    for namespace in snapshot.namespaces.values():
        changes += _changes_to_dict(namespace, paths[namespace.node])
    for slot in snapshot.slots.values():
        if (now := slot_value(slot.owner, slot.name)) is not slot.given:
            if now is MISSING:
                raise Refusal(Kind.EFFECT, f"It deletes {paths[slot.node]}.")
            changes.append(Change(object.__setattr__, slot.node, slot.name, now))
    for items in snapshot.lists:
        now, path = list.copy(items.items), paths[items.node]
        # An argument's list can be as short again in the next call.
        if len(now) > len(items.given) and not path.startswith("arguments"):
            raise Refusal(
                Kind.EFFECT,
                f"It appends to the list {path}, which it may read too. Return the value, and "
                "append it outside.",
            )
        if len(now) != len(items.given) or any(map(operator.is_not, now, items.given)):
            changes.append(Change(_set_elements, items.node, None, tuple(now)))
    for log in snapshot.logs.values():
        if log.name in snapshot.read_names or len(log.items) < log.length:
            raise Refusal(Kind.EFFECT, f"It appends to the list {paths[log.node]}, and reads it.")
        if len(log.items) > log.length:
            changes.append(Change(_append, log.node, None, tuple(log.items[log.length :])))
    for held in snapshot.tensors:
        changes += _changes_to_tensor(held, recorder, paths[held.node])
    return changes


def remove_stand_ins(snapshot: Snapshot, result: Any) -> Any:
    """Leaves Python's objects as the plain call would have, and gives its result."""
    seen: set[int] = set()

    def real(value: Any) -> Any:
        return without_stand_ins(value, snapshot, seen)

    for namespace in snapshot.namespaces.values():
        items = namespace.items
        for key in () if namespace.is_class else _changed_keys(namespace):
            if dict.__contains__(items, key):
                dict.__setitem__(items, key, real(dict.__getitem__(items, key)))
        for key, stand_in in namespace.stand_ins.items():
            if dict.get(items, key, MISSING) is stand_in:
                dict.__setitem__(items, key, namespace.before[key])
    for slot in snapshot.slots.values():
        now = slot_value(slot.owner, slot.name)
        if now is not slot.before and now is not MISSING:
            object.__setattr__(
                slot.owner, slot.name, slot.before if now is slot.given else real(now)
            )
    for listed in snapshot.lists:
        originals = {id(given): before for given, before in zip(listed.given, listed.before)}
        for place, now in enumerate(list.copy(listed.items)):
            if (value := originals[id(now)] if id(now) in originals else real(now)) is not now:
                list.__setitem__(listed.items, place, value)
    for log in snapshot.logs.values():
        log.items[log.length :] = map(real, log.items[log.length :])
    for _, question, _ in snapshot.probes:
        if isinstance(queue := question.args[0], collections.deque):
            for place, now in enumerate(list(queue)):
                queue[place] = real(now)
    return real(result)
