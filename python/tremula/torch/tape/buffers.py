"""Names the storages that a recorded call meets."""

import collections
import itertools
from operator import attrgetter
from typing import Any

import torch

import tremula._engine as _engine
from tremula.torch import private
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import Buffer, Constant, Layout, View

PLAIN_ARGUMENTS = (
    *(type(None), int, float, bool, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
# With its address, shape and strides, they decide a tensor's view.
_QUESTIONS = private.storage_id, torch.Tensor.is_conj, torch.Tensor.is_neg, attrgetter("dtype")


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in _PLAIN_TENSORS
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (private.is_wrapped_by_func(tensor) or private.is_batched_gradient(tensor))
    )


def _not_plain(tensor: torch.Tensor) -> Refusal:
    if not tensor.is_cpu:
        cause = f"It uses a tensor on {tensor.device.type}."
        return Refusal(Kind.TENSOR, cause, "Only CPU tensors are compiled.")
    if tensor.layout != torch.strided:
        cause = "It uses a sparse tensor for more than an embedding's update."
        return Refusal(Kind.TENSOR, cause, "Use .to_dense().")
    name = "nested tensor" if tensor.is_nested else type(tensor).__name__
    cause = f"It uses a {name} that is not plain memory."
    return Refusal(Kind.TENSOR, cause, "Use an ordinary tensor.")


def _layout(tensor: torch.Tensor) -> Layout:
    if not is_plain(tensor):
        raise _not_plain(tensor)
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


class Buffers:
    """Here an old buffer is a storage. `Regions` later joins those that overlap."""

    def __init__(self) -> None:
        self._by_storage: dict[int, Buffer] = {}
        self._storages = private.StorageIds()
        self._known = _engine.KnownViews(
            private.tensor_reader, _PLAIN_TENSORS, PLAIN_ARGUMENTS, _QUESTIONS
        )
        self.known_view, self.known_operands = self._known.find, self._known.operands
        self._new_numbers = itertools.count()
        self._addresses: list[int] = []  # of the old ones
        self.writes = collections.Counter[Buffer]()
        self.operands: set[View] = set()  # of any operator, also one that only makes a view

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and private.storage_id(tensor) in self._by_storage

    def all(self) -> set[Buffer]:
        return set(self._by_storage.values())

    def address_of(self, view: View) -> int:
        return self._addresses[view.buffer.number] + view.start

    def view_of(self, tensor: torch.Tensor, is_new: bool = False) -> View:
        """A storage that has not been seen is older than the call, unless it `is_new`."""
        # A storage that is resized gets a new address, so that none of its views is known.
        view: View | None = self._known.find_or_make(tensor, is_new, self._view_from_parts)
        return view or self._new_view(tensor, is_new, _layout(tensor))

    def _view_from_parts(
        self,
        tensor: torch.Tensor,
        is_new: bool,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        answers: list[Any],
    ) -> View:
        _, is_conj, is_neg, dtype = answers
        if is_conj or is_neg:
            raise _not_plain(tensor)
        layout = Layout(shape, strides, int(tensor.storage_offset()), dtype)
        return self._new_view(tensor, is_new, layout)

    def _new_view(self, tensor: torch.Tensor, is_new: bool, layout: Layout) -> View:
        storage = tensor.untyped_storage()
        key, nbytes = self._storages.id_of(storage), storage.nbytes()
        buffer = self._by_storage.get(key)
        if is_new and (buffer is None or buffer.nbytes == 0):
            buffer = self._by_storage[key] = Buffer(next(self._new_numbers), nbytes, False, layout)
        elif buffer is None:
            buffer = self._by_storage[key] = Buffer(len(self._addresses), nbytes, is_old=True)
            self._addresses.append(storage.data_ptr())
        if buffer.nbytes != nbytes:
            raise Refusal(Kind.TENSOR, "It resizes a tensor in place.", "Make a new one instead.")
        return View(buffer, *layout)

    def add_constant(self, tensor: torch.Tensor) -> None:
        """A tensor that was made from Python's data."""
        layout, storage = _layout(tensor), tensor.untyped_storage()
        buffer = Buffer(
            next(self._new_numbers),
            storage.nbytes(),
            first_layout=layout,
            constant=Constant.of(tensor) if tensor.numel() else None,
            is_borrowed=not storage.resizable(),
        )
        self._by_storage[self._storages.id_of(storage)] = buffer
