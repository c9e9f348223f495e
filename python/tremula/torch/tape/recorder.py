"""Runs each ATen call on its real tensors, and notes it on a tape."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tremula.torch import private
from tremula.torch.capture import control
from tremula.torch.capture.origins import Origin, Origins
from tremula.torch.fallback import written_arguments
from tremula.torch.private import OpOverload
from tremula.torch.refusals import MOVE_IT_OUT, Refusal, Refusals
from tremula.torch.tape import lazy_flags
from tremula.torch.tape.entries import Assumption, Buffer, Entry, Operation, Scan, View, views_in
from tremula.torch.tape.generators import Generators
from tremula.torch.tape.sparse import SparseRows, is_sparse_rows

aten = torch.ops.aten

_MOST_ASSUMED_ELEMENTS = 4096
# Their results say nothing of any value.
_METADATA = ("is_same_size", "_has_compatible_shallow_copy_type", "_fused_sdp_choice", "is_pinned")


class Pause:
    """While it is entered, what runs is Tremula's own work, and no part of the call."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not private.is_wrapped_by_func(tensor)
    )


def _why_not_plain(tensor: torch.Tensor) -> str:
    if not tensor.is_cpu:
        return f"It uses a tensor on {tensor.device.type}. Only CPU tensors are compiled."
    if tensor.layout != torch.strided:
        return "It uses a sparse tensor for more than an embedding's update. Use .to_dense()."
    return f"It uses a {type(tensor).__name__} that is not plain memory. Use an ordinary tensor."


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    return private.is_composite(op)


def _updated_statistics(op: OpOverload, args: Any) -> list[torch.Tensor]:
    """BatchNorm's schema does not admit to these."""
    updates = op is aten.native_batch_norm.default and args[5]
    return [x for x in args[3:5] if x is not None] if updates else []


class Recorder(private.DispatchMode):
    def __init__(self, refusals: Refusals, pause: Pause, layers: dict[int, str]) -> None:
        super().__init__()
        self.tape: list[Entry] = []
        self.generators = Generators(self.tape, refusals)
        self.uses_offsets = False  # of tensors that are older than the call, in their storages
        self.refusals, self._pause = refusals, pause
        self._origins = Origins(layers, lambda: (0, 0))
        # A weak reference keeps the id from being used again, but lets the data go.
        self._buffers: dict[int, tuple[Buffer, StorageWeakRef]] = {}
        self._uncounted = itertools.count(-2, -1)
        self._sparse = SparseRows(self._write_count)
        self._protected: set[Buffer] | None = None

    def view_of(self, tensor: torch.Tensor, is_new: bool = False) -> View:
        """A storage that has not been seen is older than the call, unless it `is_new`."""
        if not is_plain(tensor):
            raise Refusal(_why_not_plain(tensor))
        key, storage = private.storage_id(tensor), tensor.untyped_storage()
        if key not in self._buffers or (is_new and self._buffers[key][0].nbytes == 0):
            address = None if is_new else storage.data_ptr()
            self._buffers[key] = Buffer(storage.nbytes(), address), StorageWeakRef(storage)
        buffer = self._buffers[key][0]
        if buffer.nbytes != storage.nbytes():
            raise Refusal("It resizes a tensor in place. Make a new one instead.")
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        view = View(buffer, shape, tensor.stride(), offset, tensor.dtype)
        buffer.first_view = buffer.first_view or view
        return view

    def _write_count(self, tensor: torch.Tensor) -> int:
        """Once the recording has stopped, writes go uncounted, so no two answers are equal."""
        with private.unrecorded():
            is_counted = not self.refusals.first and is_plain(tensor)
            return self.view_of(tensor).buffer.writes if is_counted else next(self._uncounted)

    def _views(self, structure: Any) -> Any:
        if isinstance(structure, torch.Tensor):
            return self.view_of(structure)
        if isinstance(structure, list | tuple):
            return [self._views(item) for item in structure]
        if isinstance(structure, dict):
            return {key: self._views(item) for key, item in structure.items()}
        return structure

    def _origin(self) -> Origin:
        self._origins.in_forward = private.running_node() is None
        return self._origins.current()

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        with self._pause, private.unrecorded(), self.refusals.catching():
            yield

    def assume(self, tensor: torch.Tensor) -> None:
        """That its values are the same in later calls."""
        with self.noting():
            if tensor.is_floating_point() or tensor.numel() > _MOST_ASSUMED_ELEMENTS:
                raise Refusal(
                    "Python uses a computed number for more than arithmetic or comparisons. Return "
                    "the number, and use it outside the function."
                )
            view = self.view_of(tensor)
            if not view.is_empty:
                self.tape.append(Assumption(view, tensor.detach().clone(), self._origin()))

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._protected is not None:
            self._refuse_lasting_effects(op, args, kwargs)
        with self._pause:
            if op.namespace == "profiler" or op.overloadpacket.__name__ in private.SPARSE_VIEWS:
                return op(*args, **kwargs)
            if any(map(is_sparse_rows, args)):
                with self, private.without_function_hooks():
                    if (result := self._sparse.run(op, args, kwargs)) is not NotImplemented:
                        return result
            if self.refusals.first:
                return op(*args, **kwargs)
            if lazy_flags.are_involved(op, args):
                with private.without_function_hooks():
                    return lazy_flags.run(op, args, kwargs, self)
            if _is_composite(op):  # only under inference_mode
                with self:
                    return op.decompose(*args, **kwargs)
            with private.without_function_hooks():
                return self._run(op, args, kwargs)

    def _run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            with self.noting():
                self._add_constant(args[0])
            return args[0]
        if op in (aten.equal.default, aten.allclose.default):
            if op is aten.equal.default and args[0].shape != args[1].shape:
                return False
            with self:
                compare = torch.eq if op is aten.equal.default else torch.isclose
                return bool(compare(*args, **kwargs).all())
        if op is private.read_scalar:
            self.assume(args[0])
            return op(*args)
        draws = torch.Tag.nondeterministic_seeded in op.tags
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        generator = self.generators.known(given[0]) if given else torch.default_generator
        operands, written = None, []
        with self.refusals.catching():
            operands = self._views((args, kwargs))
            written = self._views(
                written_arguments(op, args, kwargs) + _updated_statistics(op, args)
            )
        if draws:
            self.generators.catch_up(generator)
        result = op(*args, **kwargs)
        if operands is not None:
            with self.refusals.catching():
                if entry := self._entry(op, operands[0], operands[1], written, result):
                    self.tape.append(entry)
                    if draws and self.generators.has_drawn(generator):
                        entry.generator = generator
        return result

    def _entry(
        self, op: OpOverload, args: Any, kwargs: Any, written: list[View], result: Any
    ) -> Operation | None:
        name, operands = op.overloadpacket.__name__, views_in((args, kwargs))
        if "c10d" in op.namespace:
            raise Refusal(
                "It talks to other processes. With DistributedDataParallel, use "
                'torch.compile(model, backend="tremula").'
            )
        if name in _METADATA or name.startswith("sym_"):
            return None
        leaves = private.pytree.tree_leaves(result)
        if not all(x is None or isinstance(x, torch.Tensor) for x in leaves):
            raise Refusal(f"{op} gives Python a value that depends on the data. {MOVE_IT_OUT}")
        results = [None if x is None else self.view_of(x, is_new=True) for x in leaves]
        if name.startswith(("as_strided", "set_")) and operands[0].buffer.address is not None:
            self.uses_offsets = True
        if any(view.buffer.is_borrowed for view in written):
            raise Refusal("It writes to a NumPy array's memory. Keep that data in a tensor.")
        for view in written:
            view.buffer.writes += 1
        old = {view.buffer for view in operands}
        is_view = bool(results) and all(x is not None and x.buffer in old for x in results)
        if torch.Tag.inplace_view in op.tags or name == "set_" or (is_view and not written):
            return None
        return Operation(op, args, kwargs, results, written, self._origin())

    def _add_constant(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor) and private.storage_id(tensor) in self._buffers:
            return
        view = self.view_of(tensor, is_new=True)
        view.buffer.constant = tensor.detach().clone()
        view.buffer.is_borrowed = not tensor.untyped_storage().resizable()

    def scan(
        self, body: control.Body, carries: control.Tensors, rows: control.Tensors, reverse: bool
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Runs all iterations unseen, and then notes the first once more."""
        with self._pause, private.unrecorded():
            last, stacks = control.plain_scan(body, carries, rows, reverse)
            last = [x.clone(memory_format=torch.contiguous_format) for x in last]
            given = [*carries, *(x[-1 if reverse else 0] for x in rows)]
            own = [x.clone(memory_format=torch.contiguous_format) for x in given]
        with self.noting():
            inputs, body_inputs = self._views([*carries, *rows]), self._new_views(own)
        if self.refusals.first:
            return last, stacks
        outer, self.tape = self.tape, []
        try:
            new, yielded = body(own[: len(carries)], own[len(carries) :])
        finally:
            iteration, self.tape = self.tape, outer
        with self.noting():
            body_results, results = self._views([*new, *yielded]), self._new_views(last + stacks)
            outer.append(
                Scan(inputs, len(carries), reverse, body_inputs, iteration, body_results, results)
            )
        return last, stacks

    def _new_views(self, tensors: list[torch.Tensor]) -> list[View]:
        return [self.view_of(x, is_new=True) for x in tensors]

    @contextlib.contextmanager
    def trial(self) -> Iterator[list[Entry]]:
        """A tape of its own, for work that the call did not ask for. It must leave no trace."""
        self._protected = {buffer for buffer, _ in self._buffers.values()}
        outer, self.tape = self.tape, []
        try:
            yield self.tape
        finally:
            self.tape, self._protected = outer, None

    def _refuse_lasting_effects(self, op: OpOverload, args: Any, kwargs: Any) -> None:
        with self._pause, private.without_function_hooks():
            written = self._views(
                written_arguments(op, args, kwargs) + _updated_statistics(op, args)
            )
        is_old = any(x.buffer in (self._protected or ()) or x.buffer.address for x in written)
        draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        if is_old or draws:
            raise Refusal(
                "Its result's backward pass draws random numbers or changes state. Call backward() "
                "inside the function."
            )
