"""The backward pass of a compiled call's results, as a program of its own."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tremula.core.function import Function
from tremula.core.values import Value
from tremula.errors import Error
from tremula.torch.compile.autograd.gradients import BackwardTape
from tremula.torch.compile.program import Launch, Program
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.entries import NO_BUFFER, Entry, Operation, Scan, View, whole
from tremula.torch.tape.replay import Replay

Gradients = Sequence[torch.Tensor | None]


def _made_by(entry: Entry) -> list[View]:
    if isinstance(entry, Scan):
        return [*entry.results, *entry.body_inputs, *(v for e in entry.body for v in _made_by(e))]
    assert isinstance(entry, Operation)
    return [*filter(None, entry.results), *entry.written]


def _dense_like(view: View) -> View:
    strides = view.strides if view.is_dense else torch.empty(view.shape, device="meta").stride()
    return View(NO_BUFFER, view.shape, strides, 0, view.dtype)


class Backward:
    def __init__(
        self, function: Function[Program], backward: BackwardTape, object_count: int
    ) -> None:
        tape = self._tape = backward.tape
        self._function, self._object_count = function, object_count
        self._seeds, self._gradients = backward.seeds, backward.gradients
        self.sources = [source.place for source in backward.sources]
        self._layouts = [_dense_like(source.view) for source in backward.sources]
        own = {view.buffer for view in backward.seeds} | {
            v.buffer for e in tape.entries for v in _made_by(e)
        }
        used = [v for e in tape.entries for v in e.operands] + list(
            filter(None, backward.gradients)
        )
        used = [v for v in used if v.buffer not in own and not v.is_empty]
        from_forward = {
            v.buffer: v.dtype for v in used if not v.buffer.is_old and v.buffer.constant is None
        }
        # What the forward program must give, and the user's tensors that must stay as they are.
        self.saved = [whole(buffer, dtype) for buffer, dtype in from_forward.items()]
        needed = dict.fromkeys(tape.region_of(v) for v in used if v.buffer.is_old)
        self.owners = [owner for region in needed for owner in region.owners]
        self._launches: dict[tuple[bool, ...], tuple[Launch, list[int]]] = {}

    @property
    def programs(self) -> list[Program]:
        return [launch.program for launch, _ in self._launches.values()]

    def launch_for(self, present: tuple[bool, ...]) -> tuple[Launch, list[int]]:
        """For these of the results' gradients. Also gives the sources that then get one."""
        if present not in self._launches:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                replay, seeds, wanted = self._replay(present)
                layouts = [self._layouts[k] for k in wanted]
                ir = replay.finish(list(wanted.values()))
            given = [*self.saved, *seeds]
            launch = Launch(self._function, replay, set(), given, layouts, ir, self._object_count)
            self._launches[present] = launch, list(wanted)
        return self._launches[present]

    def prepare(self) -> None:
        """Raises Refusal early. With several results, the program depends on which get used."""
        if len(self._seeds) == 1:
            self.launch_for((True,))
        else:
            self._replay((True,) * len(self._seeds))

    def _replay(self, present: tuple[bool, ...]) -> tuple[Replay, list[View], dict[int, Value]]:
        """Also gives the seeds that are inputs, and the gradients by their source's place."""
        replay, seeds = Replay(self._tape), list(itertools.compress(self._seeds, present))
        replay.bind(filter(None, self._gradients))
        for view in (*self.saved, *seeds):
            replay.add_input(view)
        # Autograd skips what comes only from results that have no gradient. Zeros stand for it.
        live = {view.buffer for view in seeds}
        skipped = {view.buffer for view in self._seeds} - live
        zeros = [view for view in self._seeds if view.buffer in skipped]
        for entry in self._tape.entries:
            for view in zeros:
                replay.define(view, replay.graph.full(view.as_real.shape, 0, view.as_real.dtype))
            operands, made = {view.buffer for view in entry.operands}, _made_by(entry)
            buffers, zeros = {view.buffer for view in made}, []
            if operands & live:
                live, skipped = live | buffers, skipped - buffers
            elif operands & skipped:
                skipped |= buffers
                if isinstance(entry, Operation):
                    zeros = [view for view in made if not view.is_empty]
                    continue
            replay.play([entry])
        wanted = {
            k: replay.value_of(view).permute(self._layouts[k].as_real.memory_order)
            for k, view in enumerate(self._gradients)
            if view and view.buffer not in skipped and not view.is_empty
        }
        return replay, seeds, wanted

    def __call__(self, saved: Sequence[torch.Tensor], gradients: Gradients) -> Gradients:
        """`saved` has the owners' tensors, and then those from the forward program."""
        objects: list[Any] = [None] * self._object_count
        for (place, view, _), tensor in zip(self.owners, saved):
            if (tensor.shape, tensor.stride(), tensor.dtype) != (
                view.shape,
                view.strides,
                view.dtype,
            ):
                raise Error(
                    "A tensor's .data changed its form since the forward pass. Repeat that pass."
                )
            objects[place] = tensor
        objects += saved[len(self.owners) :]
        objects += [x.resolve_conj().resolve_neg().contiguous() for x in gradients if x is not None]
        results: list[torch.Tensor | None] = [None] * len(self.sources)
        if all(x is None for x in gradients):
            return results
        with self._function.store.lock:
            launch, wanted = self.launch_for(tuple(x is not None for x in gradients))
            first = len(objects)
            if not launch(objects):
                raise Error(
                    "Tensors that shared memory in the forward pass no longer do. Repeat that pass."
                )
        for k, gradient in zip(wanted, objects[first:]):
            results[k] = gradient
        return results


class CompiledCall(torch.autograd.Function):
    """Joins results that a program has computed to the tensors that they came from."""

    @staticmethod
    def forward(
        context: Any,
        backward: Backward,
        results: list[torch.Tensor],
        saved: list[torch.Tensor],
        in_pytorch: Callable[[Gradients], Gradients],
        *sources: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        context.compiled, context.in_pytorch = backward, in_pytorch
        context.set_materialize_grads(False)
        context.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        saved = context.saved_tensors
        is_ordinary = not torch.is_grad_enabled() and all(
            x is None or is_plain(x) for x in gradients
        )
        found = context.compiled(saved, gradients) if is_ordinary else context.in_pytorch(gradients)
        return None, None, None, None, *found
