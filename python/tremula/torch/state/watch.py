"""Notices that a tensor has been written, without reading all of it."""

import operator
import time
from collections.abc import Iterable

import torch

from tremula._engine import Check, Guard, Load
from tremula.torch import private

_FIRST_CALLS, _RARITY = 20, 200
_version_of = operator.attrgetter(private.VERSION)


def reach(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


class TensorWatch:
    """Use it with function hooks off.

    A write through `.data` or NumPy counts no new version, so a few values are compared as well.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._guard = guard = Guard(private.tensor_reader, 0)  # an inference tensor has no version
        node = guard.add(Load.Constant, 0, tensor)
        guard.expect_sample(node, tensor, reach(tensor) if tensor.is_cpu else 0)
        version = guard.add(Load.Attribute, node, private.VERSION)
        guard.expect(version, Check.Equal, private.version(tensor))

    def has_changed(self) -> bool:
        return self._guard.match(()) is None


class QuickWatch:
    """Says when tensors' own watches are worth asking, which for a large model takes a millisecond.

    That is after any new version, in the first calls, and now and then for writes that count none.
    """

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._calls, self._due = 0, 0.0

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors, self._calls = [x for x in tensors if not x.is_inference()], 0

    def is_worth_asking(self) -> bool:
        old, self._versions = self._versions, list(map(_version_of, self._tensors))
        self._calls += 1
        return old != self._versions or self._calls <= _FIRST_CALLS or time.monotonic() > self._due

    def was_asked(self, since: float) -> None:
        now = time.monotonic()
        self._due = now + _RARITY * (now - since)
