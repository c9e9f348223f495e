"""The arrays of one recorded call: where each came from, and what a guard must check of it."""

from typing import Any

import numpy as np
import torch

from tremula._engine import Check
from tremula.torch import private
from tremula.torch.effects import arrays
from tremula.torch.effects.formulas import Number
from tremula.torch.effects.numbers import Numbers
from tremula.torch.effects.steps import Operand, Step
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import disguises
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Variable
from tremula.torch.tape.entries import Buffer

_from_numpy = torch.from_numpy  # which a recording replaces


def _form(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype


def _bounds(array: np.ndarray) -> tuple[int, int]:
    start, ends = array.ctypes.data, [(n - 1) * k for n, k in zip(array.shape, array.strides)]
    low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
    return start + low, start + high + array.itemsize


def _are_apart(*objects: Any) -> bool:
    """Whether none of the arrays shares memory with one of the tensors."""
    bounds = [_bounds(x) for x in objects if type(x) is np.ndarray]
    for storage in (x.untyped_storage() for x in objects if type(x) is not np.ndarray):
        start = storage.data_ptr()
        if any(start < high and low < start + storage.nbytes() for low, high in bounds):
            return False
    return True


class ArrayState:
    def __init__(self, snapshot: Snapshot, numbers: Numbers) -> None:
        self._snapshot, self._buffers, self._numbers = snapshot, snapshot.buffers, numbers
        self._made: list[arrays.Array] = []
        self._sources: dict[int, Any] = {}  # their stand-ins, by the ids of Python's own arrays
        self._tensors: dict[Step, torch.Tensor] = {}
        self._pinned: set[Step] = set()
        self._read_buffers: dict[Buffer, int] = {}  # with the writes before NumPy first read each
        self._read_after_writes: dict[int, np.ndarray] = {}  # by their nodes

    def known(self, array: np.ndarray) -> Any:
        return self._sources.get(id(array))

    def add_source(self, owner: arrays.Owner, step: Step) -> Any:
        assert step.node is not None
        self._snapshot.nodes.is_first(step.node, step.value)
        stand_in = self._sources[id(step.value)] = self.add(owner, step)
        return stand_in

    def add(self, owner: arrays.Owner, step: Step) -> Any:
        """Gives its stand-in."""
        nodes, value = self._snapshot.nodes, step.value
        self._made.append(array := arrays.new_stand_in(owner, step))
        if step.node is not None:
            nodes.expect(step.node, Check.Type, type(value))
        if type(value) is np.ndarray:
            self._snapshot.replace(value, array.stand_in)
            if step.node is not None:
                nodes.name(step.node, array.stand_in)
                nodes.expect(nodes.call(step.node, _form), Check.Equal, _form(value))
        return array.stand_in

    def tensor_of(self, step: Step) -> torch.Tensor:
        if step.tensor is not None:
            return step.tensor
        if step not in self._tensors:
            assert step.node is not None
            with private.unrecorded():
                tensor = self._tensors[step] = _from_numpy(step.value)
            with self._snapshot.noting():
                self._snapshot.reach(self._snapshot.nodes.call(step.node, _from_numpy), tensor)
        return self._tensors[step]

    def note_read(self, operand: Operand, is_late: bool) -> None:
        """NumPy reads it now, and in a later call before or after all of the program's writes."""
        if isinstance(operand, Number):
            return
        writes = self._buffers.writes
        for buffer in operand.buffers:
            self._read_buffers.setdefault(buffer, writes[buffer])
        is_early_array = operand.node is not None and type(operand.value) is np.ndarray
        if is_early_array and (is_late or any(buffer.is_old for buffer in writes)):
            self._read_after_writes[operand.node] = operand.value  # type: ignore[index]

    def pin(self, root: Operand) -> None:
        """Later calls must have the same contents."""
        pending = [root]
        while pending:
            if isinstance(operand := pending.pop(), Number):
                self._numbers.pin(operand)
            elif operand not in self._pinned:
                self._pinned.add(operand)
                pending += operand.operands
                with self._snapshot.noting():
                    self._pin_step(operand)

    def _pin_step(self, step: Step) -> None:
        nodes = self._snapshot.nodes
        if step.tensor is not None and step.function:
            cause = "It formats a tensor for more than a print or a log."
            raise Refusal(Kind.TENSOR, cause, "Return the tensor, and format it outside.")
        if step.tensor is not None:
            cause = "It computes with a tensor's numpy(), and needs the answer before it ends."
            raise Refusal(Kind.TENSOR, cause, "Compute with the tensor instead.")
        if step.node is None:
            return
        if type(step.value) is not np.ndarray:
            nodes.expect(nodes.apply(lambda x: x, [step.node]), Check.Equal, step.value)
        elif step.is_drawn:
            cause = "It uses NumPy's random numbers in a way that cannot be followed."
            raise Refusal(Kind.RANDOMNESS, cause, "Make them a tensor first.")
        else:
            self.note_read(step, is_late=False)
            self._snapshot.read_array(step.node, step.value)

    def expose_all(self) -> None:
        """Those that the call may be at work with."""
        for array in list(self._made):
            is_array, is_early = type(array.step.value) is np.ndarray, array.step.node is not None
            tables = 1 + is_array + (is_array and is_early)  # of disguises, originals and nodes
            if disguises.is_held(array, tables):
                arrays.exposed(array.stand_in)

    def finish(self) -> None:
        writes, nodes = self._buffers.writes, self._snapshot.nodes
        if any(writes[buffer] != count for buffer, count in self._read_buffers.items()):
            cause = "It reads a tensor's numpy() or prints it, and later writes to that tensor."
            raise Refusal(Kind.TENSOR, cause, "Use its clone() for that.", "")
        written = {x.node: x.tensor for x in self._snapshot.tensors if writes[x.view.buffer]}
        if written and self._read_after_writes:
            objects = self._read_after_writes | written
            if not _are_apart(*objects.values()):
                cause = "NumPy reads memory that the function writes to through a tensor."
                raise Refusal(Kind.TENSOR, cause, "Compute with the tensor instead.", "")
            source = Variable("the memory of its NumPy arrays")
            nodes.expect(nodes.apply(_are_apart, list(objects), source), Check.Is, True)

    def close(self) -> None:
        while self._made:
            arrays.reveal(self._made.pop().stand_in)
