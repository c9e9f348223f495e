"""The stretches of the user's memory that a program works on."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tremula.torch.refusals import Refusal
from tremula.torch.tape.entries import View


class Owner(NamedTuple):
    """A tensor that each call finds anew, at this place in its list of objects."""

    place: int
    view: View
    is_input: bool = False


@dataclass(eq=False)
class Region:
    """Tensors that overlap are one value in the program, so a write to one shows in the others."""

    start: int
    end: int
    owners: list[Owner] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        dtypes = {owner.view.as_real.dtype for owner in self.owners}
        if len(dtypes) > 1:
            raise Refusal("It uses one memory under two types. Use separate tensors.")
        return dtypes.pop()

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its elements in the order of memory."""
        for view in (owner.view.as_real for owner in self.owners):
            if view.is_dense and view.span == self.end - self.start:
                return tuple(view.shape[a] for a in view.memory_order)
        return ((self.end - self.start) // self.dtype.itemsize,)


class Regions:
    def __init__(self, owners: Iterable[Owner]) -> None:
        self._all: list[Region] = []
        owners = (x for x in owners if not x.view.is_empty and x.view.buffer.address is not None)
        for owner in sorted(owners, key=lambda owner: owner.view.address):
            start = owner.view.address
            if not self._all or start >= self._all[-1].end:
                self._all.append(Region(start, start))
            self._all[-1].end = max(self._all[-1].end, start + owner.view.span)
            self._all[-1].owners.append(owner)
        self._starts = [region.start for region in self._all]

    def of(self, view: View, line: str = "") -> Region:
        place = bisect.bisect(self._starts, view.address) - 1
        if place < 0 or view.address + view.span > self._all[place].end:
            raise Refusal(
                f"It uses a tensor of shape {list(view.shape)} that comes from no argument, "
                "attribute or variable. Pass that tensor in.",
                line,
            )
        return self._all[place]
