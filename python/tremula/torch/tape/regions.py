"""Finishes a tape: views of the user's storages become views of regions, which have no address."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.buffers import Buffers
from tremula.torch.tape.entries import (
    NO_BUFFER,
    Assumption,
    Buffer,
    Entry,
    Finite,
    Mark,
    Operation,
    Owner,
    Region,
    Rewind,
    Scan,
    Tape,
    View,
)


@dataclasses.dataclass(eq=False)
class _Stretch:
    start: int
    end: int
    owners: list[Owner]


def _overlapping(owners: Iterable[Owner], buffers: Buffers) -> list[_Stretch]:
    """In the order of their addresses."""
    stretches: list[_Stretch] = []
    old = (x for x in owners if x.view.buffer.is_old and not x.view.is_empty)
    for owner in sorted(old, key=lambda owner: buffers.address_of(owner.view)):
        start = buffers.address_of(owner.view)
        if not stretches or start >= stretches[-1].end:
            stretches.append(_Stretch(start, start, []))
        stretches[-1].end = max(stretches[-1].end, start + owner.view.span)
        stretches[-1].owners.append(owner)
    return stretches


def _idle_wholes(stretch: _Stretch, buffers: Buffers) -> list[Owner]:
    """Such as a data set that is only asked for its length. Each batch lies elsewhere in it."""
    spans = [x.view.span for x in stretch.owners if x.view in buffers.operands]
    longest = max(spans, default=math.inf)
    return [x for x in stretch.owners if x.view.span > longest]


class Regions:
    def __init__(self, owners: Sequence[Owner], buffers: Buffers, is_sample: bool = False) -> None:
        self._buffers, self._is_sample = buffers, is_sample
        self._stretches = _overlapping(owners, buffers)
        idle = [x for s in self._stretches if s.owners[1:] for x in _idle_wholes(s, buffers)]
        if idle:
            self._stretches = _overlapping((x for x in owners if x not in idle), buffers)
        apart = [stretch for x in idle for stretch in _overlapping([x], buffers)]
        self._starts = [stretch.start for stretch in self._stretches]
        self._regions: dict[_Stretch, Region] = {}
        self._resolved: dict[int, tuple[View, View]] = {}  # by the id of the first
        # Numbered by their owners' places, so that addresses leave no trace.
        for stretch in sorted(
            self._stretches + apart, key=lambda x: min(o.place for o in x.owners)
        ):
            buffer = Buffer(len(self._regions), stretch.end - stretch.start, is_old=True)
            moved = (x._replace(view=self._moved(x.view, buffer, stretch)) for x in stretch.owners)
            self._regions[stretch] = Region(buffer, tuple(moved))
        self.all = tuple(self._regions.values())
        self.owner_views = {x.place: x.view for region in self.all for x in region.owners}

    def _moved(self, view: View, buffer: Buffer, stretch: _Stretch) -> View:
        offset = (self._buffers.address_of(view) - stretch.start) // view.dtype.itemsize
        return View(buffer, view.shape, view.strides, offset, view.dtype)

    def resolve(self, view: View, line: str = "") -> View:
        """As a finished tape has it."""
        if 0 in view.shape:
            return View(NO_BUFFER, view.shape, view.strides, 0, view.dtype)
        if not view.buffer.is_old:
            return view
        if id(view) not in self._resolved:
            stretch = self._stretch_of(view, line)
            moved = self._moved(view, self._regions[stretch].buffer, stretch)
            self._resolved[id(view)] = view, moved
        return self._resolved[id(view)][1]

    def _resolve_all(self, items: tuple[Any, ...], line: str) -> tuple[Any, ...]:
        resolved = list(items)
        for place, item in enumerate(items):
            if type(item) is View:
                resolved[place] = self.resolve(item, line)
            elif type(item) is tuple:
                resolved[place] = self._resolve_all(item, line)
        return tuple(resolved)

    def _stretch_of(self, view: View, line: str) -> _Stretch:
        address = self._buffers.address_of(view)
        place = bisect.bisect(self._starts, address) - 1
        if place < 0 or address + view.span > self._stretches[place].end:
            cause = (
                f"It uses a tensor of shape {list(view.shape)} that comes from no argument, "
                "attribute or variable."
            )
            raise Refusal(Kind.OBJECT, cause, "Pass that tensor in.", line)
        stretch = self._stretches[place]
        if len({owner.view.as_real.dtype for owner in stretch.owners}) > 1:
            cause = "It uses one memory under two types."
            raise Refusal(Kind.TENSOR, cause, "Use separate tensors.", line)
        return stretch

    def tape(self, entries: Sequence[Entry]) -> Tape:
        needed = {entry.mark for entry in entries if isinstance(entry, Rewind)}
        kept = (x for x in entries if not isinstance(x, Mark) or x in needed)
        return Tape(tuple(map(self._finished, kept)), self.all, self._is_sample)

    def _finished(self, entry: Entry) -> Entry:
        if isinstance(entry, Mark | Rewind):
            return entry
        origin, line, resolve = entry.origin, entry.origin.line, self._resolve_all
        match entry:
            case Operation():
                return Operation(
                    entry.name,
                    resolve(entry.args, line),
                    entry.kwargs and resolve(entry.kwargs, line),
                    resolve(entry.results, line),
                    entry.written and resolve(entry.written, line),
                    entry.default_dtype,
                    entry.generator,
                    origin,
                )
            case Assumption():
                return dataclasses.replace(entry, view=self.resolve(entry.view, line))
            case Finite():
                return Finite(resolve(entry.views, line), origin)
            case Scan():
                return dataclasses.replace(
                    entry,
                    inputs=resolve(entry.inputs, line),
                    body=self.tape(entry.body).entries,
                    body_results=resolve(entry.body_results, line),
                )
