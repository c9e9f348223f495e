"""Gives a program's outputs their places, and makes a call's new tensors out of them."""

from collections.abc import Callable
from typing import Any

import torch

from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import Buffer, Tape, View, whole

Maker = Callable[[list[Any]], torch.Tensor]  # gets a program's list of objects


def _view_maker(view: View, place: int, offset: int) -> Maker:
    """`offset` counts from the start of the tensor at `place`."""
    shape, strides, dtype = view.shape, view.strides, view.dtype

    def make(objects: list[Any]) -> torch.Tensor:
        base = objects[place].detach()
        if base.dtype.itemsize != dtype.itemsize:  # one of them is complex
            start = (base.storage_offset() * base.dtype.itemsize) // dtype.itemsize + offset
            return torch.empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)
        return base.as_strided(shape, strides, base.storage_offset() + offset).view(dtype).detach()

    return make


class Outputs:
    """Each is a whole buffer, so that tensors that shared memory in the recorded call still do."""

    def __init__(self, tape: Tape, first_place: int) -> None:
        self._tape, self._first_place = tape, first_place
        self._by_buffer: dict[Buffer, tuple[int, View]] = {}

    @property
    def views(self) -> list[View]:
        return [view for _, view in self._by_buffer.values()]

    def add(self, view: View) -> tuple[int, View]:
        """The place and the form of the output that holds its buffer."""
        if view.buffer.is_borrowed:
            cause = "It returns a tensor on NumPy's memory."
            raise Refusal(Kind.TENSOR, cause, "Return a copy.", "")
        place = self._first_place + len(self._by_buffer)
        return self._by_buffer.setdefault(view.buffer, (place, whole(view.buffer, view.dtype)))

    def maker(self, view: View) -> Maker:
        if view.is_empty:
            return lambda _: torch.empty(view.shape, dtype=view.dtype)
        if view.buffer.is_old:
            place, base, _ = self._tape.region_of(view).owners[0]
            return _view_maker(view, place, (view.start - base.start) // view.dtype.itemsize)
        is_first = view.buffer not in self._by_buffer
        place, base = self.add(view)
        if is_first and view == base:
            return lambda objects: objects[place]
        return _view_maker(view, place, view.offset)
