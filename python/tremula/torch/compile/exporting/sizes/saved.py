"""Undoes the calls that the user did not ask for."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from tremula.torch.compile.recording import Recording
from tremula.torch.effects.changes import ITEM
from tremula.torch.reads.guards import MISSING
from tremula.torch.reads.holders import Namespace, slot_value
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.entries import NO_BUFFER, View


def _place_of(tensor: torch.Tensor) -> tuple[int, View]:
    view = View(NO_BUFFER, tuple(tensor.shape), tensor.stride(), 0, tensor.dtype)
    return tensor.data_ptr(), view


class _SavedTensor:
    """It works on bytes, since PyTorch refuses to write to some tensors, and counts all writes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._data, self._requires_grad = tensor, tensor.data, tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        address, view = self._place = _place_of(tensor)
        memory = (ctypes.c_uint8 * view.span).from_address(address)
        self._memory = np.frombuffer(memoryview(memory), np.uint8)
        self._bytes = self._memory.copy()

    def restore(self) -> None:
        tensor = self._tensor
        if _place_of(tensor) != self._place:
            tensor.data = self._data
        if not np.array_equal(self._memory, self._bytes):  # the memory may be read-only
            self._memory[:] = self._bytes
        if tensor.requires_grad != self._requires_grad:
            tensor.requires_grad = self._requires_grad
        if tensor.is_leaf and tensor.grad is not self.grad:
            tensor.grad = self.grad


def _used_keys(namespace: Namespace) -> Iterable[Any]:
    if namespace.is_class:
        return ()
    whole = (*namespace.before, *dict.keys(namespace.items)) if namespace.is_whole else ()
    return (*whole, *namespace.read, *namespace.stored)


class SavedState:
    """What the user's own call left, in each place that any recorded call has reached."""

    def __init__(self, recording: Recording, objects: list[Any]) -> None:
        """Of the user's call, with the objects that its guard finds now."""
        snapshot = recording.snapshot
        self._generators = [(x, x.get_state()) for x in recording.recorder.generators.all]
        self._tensors: dict[int, _SavedTensor] = {}
        self._items: dict[tuple[int, Any], tuple[dict[Any, Any], Any]] = {}
        self._slots: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._sequences: dict[int, tuple[Any, list[Any]]] = {}
        for held in snapshot.tensors:
            self.add_tensor(objects[held.node])
        for namespace in snapshot.namespaces.values():
            items = objects[namespace.node]
            for key in _used_keys(namespace):
                self._items[id(items), key] = items, ITEM.get(items, key)
        for slot in snapshot.slots.values():
            if not slot.is_fixed:
                owner = objects[slot.node]
                self._slots[id(owner), slot.name] = owner, slot_value(owner, slot.name)
        logs = [x.node for x in snapshot.watched.watches.values() if x.appended]
        for node in [x.node for x in snapshot.lists] + logs:
            self._sequences[id(objects[node])] = objects[node], list(objects[node])

    def add_tensor(self, tensor: torch.Tensor) -> None:
        """Before a call uses it."""
        if id(tensor) not in self._tensors and is_plain(tensor):
            saved = self._tensors[id(tensor)] = _SavedTensor(tensor)
            if saved.grad is not None:
                self.add_tensor(saved.grad)

    def add_containers(self, snapshot: Snapshot) -> None:
        """After a call, which may have reached others than the earlier ones did."""
        for namespace in snapshot.namespaces.values():
            items, before = namespace.items, namespace.before
            for key in _used_keys(namespace):
                self._items.setdefault((id(items), key), (items, before.get(key, MISSING)))
        for slot in snapshot.slots.values():
            if not slot.is_fixed:
                self._slots.setdefault((id(slot.owner), slot.name), (slot.owner, slot.before))
        for listed in snapshot.lists:
            self._sequences.setdefault(id(listed.items), (listed.items, listed.before))
        for watch in snapshot.watched.watches.values():
            if watch.appended:
                earlier = list(watch.container)[: -len(watch.appended)]
                self._sequences.setdefault(id(watch.container), (watch.container, earlier))

    def restore(self) -> None:
        for (_, key), (items, value) in self._items.items():
            if ITEM.get(items, key) is not value:
                ITEM.put(items, key, value)
        for (_, name), (owner, value) in self._slots.items():
            if slot_value(owner, name) is value:
                continue
            if value is MISSING:
                object.__delattr__(owner, name)
            else:
                object.__setattr__(owner, name, value)
        for sequence, elements in self._sequences.values():
            if list(map(id, sequence)) != list(map(id, elements)):
                sequence.clear()
                sequence.extend(elements)
        for tensor in self._tensors.values():
            tensor.restore()
        for generator, state in self._generators:
            generator.set_state(state)
