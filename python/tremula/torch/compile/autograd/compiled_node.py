"""The autograd node of one stretch of a compiled call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tremula.core.function import Function
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.compile.autograd.backward import Backward
from tremula.torch.compile.autograd.functions import Gradients
from tremula.torch.compile.autograd.graph import SPENT, Graph, Stretch
from tremula.torch.compile.autograd.rebuilt import Memory, Rebuilt
from tremula.torch.compile.outputs import Outputs
from tremula.torch.compile.program import Program
from tremula.torch.obstacles import Obstacle, obstacle_of
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.entries import Buffer, View

_MOST_SLOW_QUESTIONS = 2  # after these, an input counts as wanted unless more would be freed for it
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a tensor of shape {shape}, which a compiled call saved, is at version {now}; "
    "expected version {then} instead."
)


@dataclasses.dataclass
class Passes:
    """How the backward passes of one variant's stretches have run."""

    compiled: int = 0
    in_pytorch: int = 0
    failure: Obstacle | None = None  # to compile one


def placeholder(layout: View) -> torch.Tensor:
    """It has the memory of one element."""
    return torch.empty_strided(layout.shape, (0,) * len(layout.shape), dtype=layout.dtype)


def _anchor(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps the edge that the tensor has now, even past a write in place, but not its memory."""
    anchor = private.unsafe_view(tensor, tensor.shape)
    anchor.data = torch.empty(0, dtype=tensor.dtype)
    return anchor


def _is_ordinary(gradient: torch.Tensor) -> bool:
    if private.is_batched_gradient(gradient) or private.is_known_zero(gradient):
        return False
    return is_plain(gradient) or is_plain(gradient.resolve_conj().resolve_neg())


class CompiledStretch:
    """It saves tensors by itself, to free and check just those that PyTorch's nodes would."""

    def __init__(
        self,
        function: Function[Program],
        graph: Graph,
        stretch: Stretch,
        outputs: Outputs,
        passes: Passes,
    ) -> None:
        self._function, self._stretch, self._passes = function, stretch, passes
        self._under_autocast, self._object_count = graph.under_autocast, outputs.first_place
        self.inputs = [x.edge for x in stretch.inputs]
        self.outputs = [x.edge for x in stretch.outputs]
        self._makers = [outputs.maker(x.view) if x.view else None for x in stretch.outputs]
        self._saved_results = [k for k, x in enumerate(stretch.outputs) if x.is_saved]
        self._all_holders = 0
        for x in stretch.inputs:
            self._all_holders |= x.holders

        buffers: dict[Buffer, tuple[View, int]] = {}
        for view, holders in stretch.saved:
            if not outputs.is_constant(view.buffer):
                buffers[view.buffer] = view, holders | buffers.get(view.buffer, (view, 0))[1]
        # The place and the view of each tensor to save, and its holders. The user's come first.
        old = [
            (owner.place, owner.view, holders)
            for view, holders in buffers.values()
            if view.buffer.is_old
            for owner in stretch.tape.region_of(view).owners
        ]
        new = [(*outputs.add(x), holders) for x, holders in buffers.values() if not x.buffer.is_old]
        self._places = [place for place, _, _ in old + new]
        self._views = [view for _, view, _ in old + new]
        self._holders = [holders for _, _, holders in old + new]
        self._old_forms = [(view.shape, view.strides, view.dtype) for _, view, _ in old]
        self._numbers = [k for k, x in enumerate(self._places) if x in outputs.number_places]
        # A node that saved a view, such as a weight's transpose, does not see a new `.data`.
        whole = {view for view, _ in stretch.saved}
        self._only_viewed = [k for k, (_, view, _) in enumerate(old) if view not in whole]
        self.backward = Backward(function, stretch, self._views[len(old) :], outputs.first_place)

    def __call__(self, objects: list[Any], inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        anchors = [x if x.is_leaf else _anchor(x) for x in inputs]
        return CompiledCall.apply(self, objects, anchors, *inputs)

    def forward(self, context: Any, objects: list[Any]) -> tuple[torch.Tensor, ...]:
        saved = [objects[place] for place in self._places]
        for k in self._numbers:  # the next call writes its numbers to the same tensors
            saved[k] = saved[k].clone()
        for k in self._only_viewed:
            saved[k] = saved[k].detach()
        context.saved = saved = [x if x.is_leaf else x.detach() for x in saved]
        context.versions, context.freed = private.versions(saved), 0
        results = []
        for make, output in zip(self._makers, self._stretch.outputs):
            result = make(objects).detach() if make else placeholder(output.seed)
            results.append(result.view_as(result) if output.is_read_only else result)
        if self._saved_results:
            context.save_for_backward(*[results[k] for k in self._saved_results])
        return tuple(results)

    def _wanted(self, context: Any) -> tuple[int, int]:
        """Bits for the inputs that the running pass wants, and for the holders that it runs."""
        if private.is_whole_backward():
            return self.backward.all_inputs, self._all_holders
        wanted = holders = slow_questions = 0
        inputs = list(enumerate(zip(self._stretch.inputs, context.next_functions)))
        for k, (each, (node, _)) in reversed(inputs):
            if slow_questions < _MOST_SLOW_QUESTIONS or each.holders & ~holders:
                answer = node is not None and private.will_run(node)
                slow_questions += answer is None
                if answer is False:
                    continue
            wanted, holders = wanted | 1 << k, holders | each.holders
        return wanted, holders

    def _check(self, context: Any, holders: int) -> None:
        is_emptied = len(context.saved) < len(self._places)
        if context.freed & holders or (is_emptied and 0 in self._holders):
            raise RuntimeError(SPENT)
        if (versions := private.versions(context.saved)) != context.versions:
            for k, (now, then) in enumerate(zip(versions, context.versions)):
                if now != then and self._holders[k] & holders:
                    shape = list(context.saved[k].shape)
                    raise RuntimeError(_MODIFIED.format(shape=shape, now=now, then=then))

    def gradients(self, context: Any, given: Gradients) -> Gradients:
        wanted, holders = self._wanted(context)
        self._check(context, holders)
        found: Gradients | None = [None] * len(self.inputs)
        if wanted and any(x is not None for x in given):
            found = self._by_program(context.saved, given, wanted)
        if found is None:
            self._passes.in_pytorch += 1
            found = self._by_pytorch(context, given, wanted)
        if holders and not private.keeps_graph():
            context.freed |= holders
            if context.freed == self._all_holders:
                context.saved, context.versions = [], []
        return found

    def _suits_a_program(self, saved: list[torch.Tensor], given: Gradients) -> bool:
        if torch.is_grad_enabled() or private.is_intercepted() or self._passes.failure:
            return False
        if len(saved) < len(self._places) or self._changed_forms(saved):
            return False
        if torch.is_autocast_enabled("cpu") and not self._under_autocast:
            return False
        if not all(x.holds for x in self._stretch.bindings):
            return False
        return all(self._stretch.is_linear if x is None else _is_ordinary(x) for x in given)

    def _by_program(self, saved: list[Any], given: Gradients, wanted: int) -> Gradients | None:
        if not self._suits_a_program(saved, given):
            return None
        objects: list[Any] = [None] * self._object_count
        for place, tensor in zip(self._places, saved[: len(self._old_forms)]):
            objects[place] = tensor
        objects += saved[len(self._old_forms) :]
        present = sum(1 << k for k, x in enumerate(given) if x is not None)
        with self._function.store.lock:
            try:
                run = self.backward.prepared(present, wanted)
            except Exception as error:
                self._passes.failure = obstacle_of(error)
                return None
            try:
                found = run(objects, given)
            except Exception:  # a check has failed, and PyTorch will say why
                return None
        self._passes.compiled += found is not None
        return found

    def _changed_forms(self, saved: list[torch.Tensor]) -> list[int]:
        """The user may have assigned to a tensor's `.data` since the forward pass."""
        pairs = enumerate(zip(saved, self._old_forms))
        return [k for k, (x, form) in pairs if (x.shape, x.stride(), x.dtype) != form]

    def _by_pytorch(self, context: Any, given: Gradients, wanted: int) -> Gradients:
        saved = list(context.saved)
        for k in self._changed_forms(saved):
            shape, strides, dtype = self._old_forms[k]
            if saved[k].shape != shape:
                raise Error(
                    "A tensor's .data changed its shape since the forward pass. Repeat that pass."
                )
            saved[k] = torch.empty_strided(shape, strides, dtype=dtype).copy_(saved[k].detach())
        edges = [self.outputs[k] for k in self._saved_results]
        results = (
            dict(zip(edges, context.saved_tensors)) if edges and torch.is_grad_enabled() else {}
        )
        memory = Memory(list(zip(self._views, saved)))
        return Rebuilt(self._stretch, memory, context.anchors, results).gradients(given, wanted)


class CompiledCall(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, stretch: CompiledStretch, objects: list[Any], anchors: Any, *_: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        context.stretch, context.anchors = stretch, anchors
        context.set_materialize_grads(False)
        return stretch.forward(context, objects)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, *context.stretch.gradients(context, gradients)
