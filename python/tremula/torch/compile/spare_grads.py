"""Keeps the memory of large gradients, which `zero_grad()` between two calls would give away.

The system would map it afresh for each call, page by page.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tremula.torch import private

LEAST_BYTES = 128 << 10  # the allocator itself keeps smaller blocks
Form = tuple[Any, Any, torch.dtype]  # a shape, its strides and a type
Allocator = Callable[[Sequence[Form]], list[torch.Tensor]]

_spares: weakref.WeakKeyDictionary[Any, dict[int, "_Spare"]] = weakref.WeakKeyDictionary()


def new_outputs(forms: Sequence[Form]) -> list[torch.Tensor]:
    return [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in forms]


class _Spare:
    def __init__(self, form: Form) -> None:
        self.form, (self.tensor,) = form, new_outputs([form])
        self._storage = self.tensor.untyped_storage()  # a storage has one such object, at most
        self._memory = self._describe()

    def _describe(self) -> tuple[int, ...]:
        """Sharing with another process moves the memory."""
        _, (users,) = private.use_counts([self.tensor])
        holders = sys.getrefcount(self._storage)
        return users, holders, private.address(self.tensor), self._storage.nbytes()

    def is_free(self) -> bool:
        return self._describe() == self._memory


class SpareGrads:
    def __init__(self, owner: Any, outputs: Sequence[int]) -> None:
        """`outputs` are the places of the large gradients. All programs of one `owner` share."""
        self._ranks = {place: rank for rank, place in enumerate(outputs)}
        self._spares = _spares.setdefault(owner, {})

    def new_outputs(self, forms: Sequence[Form]) -> list[torch.Tensor]:
        return [
            self._take(self._ranks[place], form)
            if place in self._ranks
            else torch.empty_strided(form[0], form[1], dtype=form[2])
            for place, form in enumerate(forms)
        ]

    def _take(self, rank: int, form: Form) -> torch.Tensor:
        spare = self._spares.get(rank)
        if spare is None or spare.form != form or not spare.is_free():
            spare = self._spares[rank] = _Spare(form)
        return spare.tensor.detach()
