"""Has PyTorch build its own nodes for a stretch, for a backward pass that no program serves.

Each operator is called again under autograd, but computes nothing: its result is the memory that
the forward program saved, or memory that is never read. A node's backward pass, of any order, reads
only what the node saves. So this draws no random numbers, writes to no buffer, and runs none of the
user's forward pass.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.compile.autograd.functions import Gradients, call_backward
from tremula.torch.compile.autograd.graph import (
    FunctionCall,
    Kept,
    KeptClosure,
    KeptNumber,
    Link,
    OperatorCall,
    Restride,
    Slot,
    Stretch,
    map_slots,
)
from tremula.torch.compile.outputs import tensor_on
from tremula.torch.tape.entries import Buffer, Operation, View, map_views, operator_named

aten = torch.ops.aten


class Memory:
    """The buffers of a recorded call, with the values of those that a later call has saved."""

    def __init__(self, saved: Sequence[tuple[View, torch.Tensor]]) -> None:
        self._bases = {view.buffer: (view.start, tensor) for view, tensor in reversed(saved)}
        self._valid = set(self._bases)

    def tensor(self, view: View) -> torch.Tensor:
        if view.is_empty:
            return torch.empty(view.shape, dtype=view.dtype)
        if view.buffer not in self._bases:
            self._bases[view.buffer] = 0, self._new(view.buffer, view.dtype)
        start, base = self._bases[view.buffer]
        return tensor_on(base, view, (view.start - start) // view.dtype.itemsize)

    def _new(self, buffer: Buffer, dtype: torch.dtype) -> torch.Tensor:
        base = torch.empty(buffer.nbytes // dtype.itemsize, dtype=dtype)
        if buffer.constant and buffer.first_layout:
            first = View(buffer, *buffer.first_layout)
            tensor_on(base, first, first.offset).copy_(buffer.constant.tensor())
        return base

    def of(self, slot: Slot) -> torch.Tensor:
        tensor = self.tensor(slot.view)
        tensor = tensor.conj() if slot.is_conj else tensor
        return (private.negated_view(tensor) if slot.is_neg else tensor).detach()

    def recompute(self, operations: Sequence[Operation]) -> None:
        """Runs those whose operands are known, and leaves the saved buffers as they are."""
        saved = set(self._valid)
        for entry in operations:
            operands = [x.buffer for x in entry.operands if not x.is_empty]
            is_known = all(x in self._valid or x.constant for x in operands)
            if not is_known or entry.generator is not None:
                continue
            if any(x.buffer in saved for x in entry.written):
                continue
            args, kwargs = map_views(self.tensor, (entry.args, entry.kwargs))
            results = private.pytree.tree_leaves(entry.op(*args, **dict(kwargs)))
            for view, result in zip(entry.results, results):
                if view and view.buffer not in self._valid and view not in entry.written:
                    self.tensor(view).copy_(result)
                    self._valid.add(view.buffer)


class _Playback(private.DispatchMode):
    """Lies under autograd, and gives each operator the answer that is ready for it."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[Any, Callable[[Any], Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answer = self.answers.pop(op, None)
        return answer(args) if answer else op(*args, **(kwargs or {}))

    def call(self, answers: dict[Any, Any], op: Any, *args: Any, **kwargs: Any) -> Any:
        self.answers = answers
        with self:
            return op(*args, **kwargs)


def _restored(data: Any, tensor_of: Callable[[Kept], Any], memory: Memory) -> Any:
    if type(data) is Kept:
        return tensor_of(data)
    if type(data) is KeptNumber:
        return memory.of(data.slot).item()
    if type(data) is KeptClosure:
        cells = tuple(types.CellType(_restored(x, tensor_of, memory)) for x in data.cells)
        return types.FunctionType(data.code, data.namespace, closure=cells)
    return tuple(_restored(x, tensor_of, memory) for x in data) if type(data) is tuple else data


def _kept_by(call: FunctionCall, memory: Memory) -> list[Kept]:
    found: list[Kept] = []
    _restored((call.saved, call.attributes), found.append, memory)
    return found


def _blank(layout: View) -> torch.Tensor:
    return torch.empty(layout.shape, dtype=layout.dtype)


class _CustomFunction(torch.autograd.Function):
    """Has the `backward` of a user's Function, without running its `forward`."""

    @staticmethod
    def forward(context: Any, call: FunctionCall, memory: Memory, *inputs: torch.Tensor) -> Any:
        kept = _kept_by(call, memory)
        outputs = [_blank(layout) for layout in call.outputs]
        for x in kept:
            if x.output is not None:
                outputs[x.output] = memory.of(x.slot)

        def tensor_of(x: Kept) -> torch.Tensor:
            if x.output is not None:
                return outputs[x.output]
            return memory.of(x.slot) if x.input is None else inputs[x.input]

        context.call, context.memory = call, memory
        context.set_materialize_grads(False)
        context.save_for_backward(*map(tensor_of, kept))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        call, tensors = context.call, iter(context.saved_tensors)
        data = call.saved, call.attributes
        saved, attributes = _restored(data, lambda _: next(tensors), context.memory)
        own = types.SimpleNamespace(saved_tensors=saved, needs_input_grad=call.needs_input_grad)
        vars(own).update(attributes)
        return None, None, *call_backward(call, own, gradients)


class _Detour(torch.autograd.Function):
    """A node that saves its result takes that result's gradient in a second derivative. Hooks on
    the outliving tensor must see it too, so it is caught, and sent there from below the node."""

    @staticmethod
    def forward(context: Any, caught: list[Any], operand: torch.Tensor, *results: Any) -> Any:
        context.caught, context.count = caught, len(results)
        context.set_materialize_grads(False)
        return operand.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> Any:
        return None, gradient, *(context.caught.pop() if context.caught else [None] * context.count)


class Rebuilt:
    def __init__(
        self,
        stretch: Stretch,
        memory: Memory,
        inputs: Sequence[torch.Tensor],
        results: dict[int, torch.Tensor],
    ) -> None:
        """`inputs` have the edges of the stretch's, and any values. `results` are the outputs
        that their own node saves, by their edges."""
        self._stretch, self._memory, self._playback = stretch, memory, _Playback()
        self._results = results
        self._detours: list[tuple[Any, Callable[[Gradients], Gradients]]] = []  # nodes and hooks
        with self._building():
            memory.recompute(stretch.recomputed)
            # Gradients stop at these, even if one input was computed from another.
            self._gates = [
                self._linked(x, _blank(edge.layout)).requires_grad_()
                for x, edge in zip(inputs, stretch.inputs)
            ]
            self._tensors = {x.edge: gate for x, gate in zip(stretch.inputs, self._gates)}
            for link in stretch.links:
                self._add(link)

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        with (
            private.outside_transforms(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield

    def gradients(self, given: Gradients, wanted: int) -> Gradients:
        """Of the inputs whose bits are `wanted`."""
        pairs = [(self._tensors[x.edge], y) for x, y in zip(self._stretch.outputs, given)]
        outputs, seeds = zip(*[pair for pair in pairs if pair[1] is not None])
        places = [k for k in range(len(self._gates)) if wanted >> k & 1]
        found = torch.autograd.grad(
            outputs,
            [self._gates[k] for k in places],
            seeds,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        for node, hook in self._detours:
            node.register_prehook(hook)
        by_place = dict(zip(places, found))
        return [by_place.get(k) for k in range(len(self._gates))]

    def _linked(self, source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """A tensor with these values, whose gradient goes to the source."""
        clone = aten.clone.default
        return self._playback.call({clone: lambda _: values}, clone, source)

    def _add(self, link: Link) -> None:
        sources = [self._tensors[edge] for edge in link.inputs]
        shown = {k: self._results[x] for k, x in enumerate(link.outputs) if x in self._results}
        caught: list[Any] = []
        if shown:
            sources[0] = _Detour.apply(caught, sources[0], *shown.values())
        if isinstance(link.maker, FunctionCall):
            made = self._apply(link.maker, sources)
        elif isinstance(link.maker, Restride):
            made = link.maker.of(self._linked(sources[0], self._memory.of(link.maker.base)))
        else:
            made = self._operate(link.maker, sources)
        for tensor in made if isinstance(made, tuple | list) else (made,):
            if tensor is not None and tensor.grad_fn:
                self._tensors[link.outputs[tensor.output_nr]] = tensor

        def catch(gradients: Gradients) -> Gradients:
            caught.append([gradients[k] for k in shown])
            return tuple(None if k in shown else x for k, x in enumerate(gradients))

        if shown:
            self._detours.append((self._tensors[link.outputs[min(shown)]].grad_fn, catch))

    def _apply(self, call: FunctionCall, sources: list[torch.Tensor]) -> Any:
        for kept in _kept_by(call, self._memory):
            if kept.input is not None:
                sources[kept.input] = self._linked(sources[kept.input], self._memory.of(kept.slot))
        return _CustomFunction.apply(call, self._memory, *sources)

    def _operate(self, call: OperatorCall, sources: list[torch.Tensor]) -> Any:
        op, memory, remaining = operator_named(call.name), self._memory, iter(sources)
        writes = private.schema(op).is_mutable

        def operand(slot: Slot) -> torch.Tensor:
            # `.data` has a version counter of its own, so the user's tensors seem untouched.
            values = memory.of(slot).data if writes else memory.of(slot)
            return self._linked(next(remaining), values) if slot.requires_grad else values

        args, kwargs = map_slots(
            operand, ((call.base, *call.args[1:]) if call.base else call.args, call.kwargs)
        )
        first = args[0]
        if call.base:
            args = _view_of(first, call.base.view, call.args[0].view), *args[1:]
        answers: dict[Any, Callable[[Any], Any]] = {}
        if call.result is None:
            answers[aten.clone.default] = lambda _: memory.of(call.original or call.args[0])
            if torch.Tag.inplace_view not in op.tags:
                answers[op] = lambda given: given[0]
        elif not op.is_view:
            answers[op] = lambda _: map_slots(memory.of, call.result)
        result = self._playback.call(answers, op, *args, **dict(kwargs))
        return first if call.result is None else result


def _view_of(tensor: torch.Tensor, base: View, view: View) -> torch.Tensor:
    if view.dtype != base.dtype:
        tensor, base = torch.view_as_real(tensor), base.as_real
    return Restride(Slot(base), view.shape, view.strides, view.offset - base.offset).of(tensor)
