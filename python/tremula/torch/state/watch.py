"""Notices each write to a tensor, usually without reading it. Use it with function hooks off.

A write through `.data` or NumPy counts no new version. But it must ask for the storage's address,
and PyTorch then takes away the storage's copy-on-write mark. So a storage that still has the mark
is unchanged, and any other is compared with a hash of all its values.
"""

import weakref
from collections.abc import Iterable

import torch

import tremula._engine as _engine
from tremula.torch import private


def reach(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _digest(tensor: torch.Tensor) -> int:
    return _engine.digest(private.address(tensor), reach(tensor)) if tensor.is_cpu else 0


class _Storage:
    """The watches of one storage share it, since one's new mark hides a write from the others."""

    all_marks = 0

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()
        self.watches: weakref.WeakSet[TensorWatch] = weakref.WeakSet()
        self.marks = 0
        self._takes_marks = tensor.is_cpu

    def is_aliased(self) -> bool:
        """Whether any tensor or array that nobody watches lies in it."""
        watched = [x for watch in self.watches for x in (watch.tensor, watch.twin)]
        bases = [base for x in watched if (base := getattr(x, private.BASE)) is not None]
        key = private.storage_id(watched[1])
        known = {id(x) for x in watched + bases if private.storage_id(x) == key}
        return private.storage_uses(self._storage) > len(known) + 1

    def mark(self, tensor: torch.Tensor) -> bool:
        """Says whether it has the mark. An alias prevents it, as it may have the address."""
        if private.is_copy_on_write(tensor):
            return True
        if self._takes_marks and not self.is_aliased():
            self._takes_marks = private.make_copy_on_write(tensor)
            self.marks += 1
            _Storage.all_marks += 1
        return private.is_copy_on_write(tensor)


_storages: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()


class TensorWatch:
    def __init__(self, tensor: torch.Tensor, is_exact: bool = True) -> None:
        """Unless `is_exact`, a tensor that takes no mark counts only by its version."""
        self.tensor, self._is_exact = tensor, is_exact
        self.twin, self.version = tensor.data, private.version(tensor)
        key = private.storage_id(tensor)
        self._storage = _storages.get(key) or _storages.setdefault(key, _Storage(self.twin))
        self._storage.watches.add(self)
        is_marked = self._storage.mark(self.twin)
        self._marks = self._storage.marks
        self._digest = _digest(self.twin) if is_marked or self._is_exact else None

    def is_aliased(self) -> bool:
        return self._storage.is_aliased()

    def is_untouched(self) -> bool:
        has_version = private.version(self.tensor) == self.version
        is_marked = private.is_copy_on_write(self.twin) and self._marks == self._storage.marks
        return has_version and is_marked

    def has_changed(self) -> bool:
        tensor, twin = self.tensor, self.twin
        if tensor.dtype != twin.dtype or not tensor.is_set_to(twin):
            return bool(tensor.numel() or twin.numel())
        if self.is_untouched():
            return False
        is_marked = self._storage.mark(twin)
        has_new_version = private.version(tensor) != self.version
        if self._digest is None or not (is_marked or self._is_exact or has_new_version):
            return has_new_version
        if self.differs_in_values():
            return True
        self._marks, self.version = self._storage.marks, private.version(tensor)
        return False

    def differs_in_values(self) -> bool:
        """A new version alone says nothing, since a capture counts one for each traced write."""
        return _digest(self.twin) != self._digest


class ConstantWatch(TensorWatch):
    def differs_in_values(self) -> bool:
        """A part of a sparse tensor shows only by its version that another has taken its place."""
        return private.version(self.tensor) != self.version or super().differs_in_values()


class Watches:
    """Asks many at once, since that is done in each call."""

    def __init__(self, watches: Iterable[TensorWatch] = ()) -> None:
        self._watches = list(watches)
        self._marked: list[torch.Tensor] = []
        self._twins: list[torch.Tensor] = []
        self._others = self._watches
        self._versions: list[int] = []
        self._all_marks = -1

    def any_changed(self) -> bool:
        marked = self._marked
        if (
            self._all_marks == _Storage.all_marks
            and all(map(private.is_copy_on_write, marked))
            and all(map(torch.Tensor.is_set_to, marked, self._twins))
            and private.versions(marked) == self._versions
        ):
            return any(map(TensorWatch.has_changed, self._others))
        if any(map(TensorWatch.has_changed, self._watches)):
            return True
        untouched = [watch for watch in self._watches if watch.is_untouched()]
        self._others = [watch for watch in self._watches if not watch.is_untouched()]
        self._marked, self._twins = [x.tensor for x in untouched], [x.twin for x in untouched]
        self._versions, self._all_marks = [x.version for x in untouched], _Storage.all_marks
        return False
