"""Gives a program's outputs their places, and makes a call's new tensors out of them."""

import functools
from typing import Any, NamedTuple, Protocol

import torch

from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import NO_BUFFER, Buffer, Tape, View, made_by, whole


class Maker(Protocol):
    def __call__(self, objects: list[Any], /) -> torch.Tensor:
        """Gets a program's list of objects."""


def tensor_on(base: torch.Tensor, view: View, offset: int) -> torch.Tensor:
    """It shares the base's memory, but is no view for autograd. `offset` counts from the base's."""
    base, shape, strides, dtype = base.detach(), view.shape, view.strides, view.dtype
    if base.dtype.itemsize != dtype.itemsize:  # one of them is complex
        start = (base.storage_offset() * base.dtype.itemsize) // dtype.itemsize + offset
        return torch.empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)
    return base.as_strided(shape, strides, base.storage_offset() + offset).view(dtype).detach()


# Makers are plain data, so that those for other sizes can be worked out.
class _Whole(NamedTuple):
    place: int

    def __call__(self, objects: list[Any]) -> torch.Tensor:
        return objects[self.place]


class _Part(NamedTuple):
    place: int
    view: View
    offset: int

    def __call__(self, objects: list[Any]) -> torch.Tensor:
        return tensor_on(objects[self.place], self.view, self.offset)


class _Empty(NamedTuple):
    view: View

    def __call__(self, _: list[Any]) -> torch.Tensor:
        return torch.empty(self.view.shape, dtype=self.view.dtype)


def form_of(view: View) -> View:
    return View(NO_BUFFER, view.shape, view.strides, 0, view.dtype)


class Outputs:
    """Each is a whole buffer, so that tensors that shared memory in the recorded call still do."""

    def __init__(self, tape: Tape, number_places: range) -> None:
        """The outputs follow the tensors that hold the numbers that are data."""
        self._tape, self.number_places, self.first_place = tape, number_places, number_places.stop
        self._by_buffer: dict[Buffer, tuple[int, View]] = {}
        self._shown: set[int] = set()  # the places from which tensors are made

    @property
    def views(self) -> list[View]:
        return [view for _, view in self._by_buffer.values()]

    @property
    def unseen(self) -> list[int]:
        """The numbers of those that only a backward pass reads."""
        return [k for k in range(len(self._by_buffer)) if self.first_place + k not in self._shown]

    @functools.cached_property
    def _written(self) -> set[Buffer]:
        return {view.buffer for entry in self._tape.entries for view in made_by(entry)}

    def is_constant(self, buffer: Buffer) -> bool:
        """Then programs have its values built in. An output is none: the user may write to it."""
        return bool(buffer.constant) and not (buffer in self._written or buffer in self._by_buffer)

    def add(self, view: View) -> tuple[int, View]:
        """The place and the form of the output that holds its buffer."""
        if view.buffer.is_borrowed:
            cause = "It returns a tensor on NumPy's memory."
            raise Refusal(Kind.TENSOR, cause, "Return a copy.", "")
        place = self.first_place + len(self._by_buffer)
        return self._by_buffer.setdefault(view.buffer, (place, whole(view.buffer, view.dtype)))

    def maker(self, view: View) -> Maker:
        if view.is_empty:
            return _Empty(view)
        if view.buffer.is_old:
            place, base, _ = self._tape.region_of(view).owners[0]
            return _Part(place, form_of(view), (view.start - base.start) // view.dtype.itemsize)
        is_first = view.buffer not in self._by_buffer
        place, base = self.add(view)
        self._shown.add(place)
        if is_first and view == base:
            return _Whole(place)
        return _Part(place, form_of(view), view.offset)
