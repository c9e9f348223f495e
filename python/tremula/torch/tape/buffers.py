"""Names the storages that a recorded call meets."""

import collections
import itertools

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tremula.torch import private
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import Buffer, Constant, Layout, View


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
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
        # A weak reference keeps the id from being used again, but lets the data go.
        self._by_storage: dict[int, tuple[Buffer, StorageWeakRef]] = {}
        self._new_numbers = itertools.count()
        self._addresses: list[int] = []  # of the old ones
        self.writes = collections.Counter[Buffer]()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and private.storage_id(tensor) in self._by_storage

    def all(self) -> set[Buffer]:
        return {buffer for buffer, _ in self._by_storage.values()}

    def address_of(self, view: View) -> int:
        return self._addresses[view.buffer.number] + view.start

    def view_of(self, tensor: torch.Tensor, is_new: bool = False) -> View:
        """A storage that has not been seen is older than the call, unless it `is_new`."""
        layout, storage = _layout(tensor), tensor.untyped_storage()
        buffer, _ = self._by_storage.get(private.storage_id(tensor), (None, None))
        if is_new and (buffer is None or buffer.nbytes == 0):
            buffer = Buffer(next(self._new_numbers), storage.nbytes(), first_layout=layout)
            self._add(tensor, buffer)
        elif buffer is None:
            self._add(tensor, buffer := Buffer(len(self._addresses), storage.nbytes(), is_old=True))
            self._addresses.append(storage.data_ptr())
        if buffer.nbytes != storage.nbytes():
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
        self._add(tensor, buffer)

    def _add(self, tensor: torch.Tensor, buffer: Buffer) -> None:
        reference = StorageWeakRef(tensor.untyped_storage())
        self._by_storage[private.storage_id(tensor)] = buffer, reference
