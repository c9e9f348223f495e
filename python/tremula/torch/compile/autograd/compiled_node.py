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
from tremula.torch.compile.autograd.graph import SPENT, Graph
from tremula.torch.compile.autograd.rebuilt import Memory, Rebuilt
from tremula.torch.compile.autograd.saving import Sizes
from tremula.torch.compile.program import Program
from tremula.torch.obstacles import Obstacle, obstacle_of
from tremula.torch.tape.buffers import is_plain

_MOST_SLOW_QUESTIONS = 2  # after these, an input counts as wanted unless more would be freed for it
_MOST_COPIED = 8192  # elements. Copying them takes less time than calling an operator by its name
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


def _anchor(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps the edge that the tensor has now, even past a write in place, but not its memory."""
    is_small = tensor.numel() <= _MOST_COPIED
    anchor = tensor.clone() if is_small else private.unsafe_view(tensor, tensor.shape)
    anchor.data = tensor.new_empty(0)
    return anchor


def _is_ordinary(gradient: torch.Tensor) -> bool:
    if private.is_batched_gradient(gradient) or private.is_known_zero(gradient):
        return False
    return is_plain(gradient) or is_plain(gradient.resolve_conj().resolve_neg())


class CompiledStretch:
    """It saves tensors by itself, to free and check just those that PyTorch's nodes would."""

    def __init__(
        self, function: Function[Program], graph: Graph, backward: Backward, passes: Passes
    ) -> None:
        self._function, self.backward, self._passes = function, backward, passes
        self._layouts, self._saving = backward.layouts, backward.layouts.saving
        self._stretch = stretch = self._saving.stretch
        self._under_autocast = graph.under_autocast
        self.inputs = [x.edge for x in stretch.inputs]
        self.outputs = [x.edge for x in stretch.outputs]
        self._saved_results = [k for k, x in enumerate(stretch.outputs) if x.is_saved]
        self._all_holders = 0
        for x in stretch.inputs:
            self._all_holders |= x.holders

    def __call__(
        self, objects: list[Any], inputs: list[torch.Tensor], sizes: Sizes
    ) -> Sequence[torch.Tensor]:
        anchors = [x if x.is_leaf else _anchor(x) for x in inputs]
        return CompiledCall.apply(self, objects, anchors, sizes, *inputs)

    def forward(self, context: Any, objects: list[Any]) -> tuple[torch.Tensor, ...]:
        saving = self._saving
        saved = [objects[place] for place in saving.places]
        for k in saving.numbers:  # the next call writes its numbers to the same tensors
            saved[k] = saved[k].clone()
        for k in saving.only_viewed:
            saved[k] = saved[k].detach()
        context.saved = saved = [x if x.is_leaf else x.detach() for x in saved]
        context.versions, context.freed = private.versions(saved), 0
        results = []
        for make, output in zip(
            self._layouts.makers.at(context.sizes.symbols), self._stretch.outputs
        ):
            result = make(objects).detach()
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
        is_emptied = len(context.saved) < len(self._saving.places)
        if context.freed & holders or (is_emptied and 0 in self._saving.holders):
            raise RuntimeError(SPENT)
        if (versions := private.versions(context.saved)) != context.versions:
            for k, (now, then) in enumerate(zip(versions, context.versions)):
                if now != then and self._saving.holders[k] & holders:
                    shape = list(context.saved[k].shape)
                    raise RuntimeError(_MODIFIED.format(shape=shape, now=now, then=then))

    def gradients(self, context: Any, given: Gradients) -> Gradients:
        wanted, holders = self._wanted(context)
        self._check(context, holders)
        found: Gradients | None = [None] * len(self.inputs)
        if wanted and any(x is not None for x in given):
            found = self._by_program(context, given, wanted)
        if found is None:
            self._passes.in_pytorch += 1
            found = self._by_pytorch(context, given, wanted)
        if holders and not private.keeps_graph():
            context.freed |= holders
            if context.freed == self._all_holders:
                context.saved, context.versions = [], []
        return found

    def _suits_a_program(self, context: Any, given: Gradients) -> bool:
        if torch.is_grad_enabled() or private.is_intercepted() or self._passes.failure:
            return False
        if len(context.saved) < len(self._saving.places) or self._changed_forms(context):
            return False
        if torch.is_autocast_enabled("cpu") and not self._under_autocast:
            return False
        if not all(x.holds for x in self._stretch.bindings):
            return False
        return all(self._stretch.is_linear if x is None else _is_ordinary(x) for x in given)

    def _by_program(self, context: Any, given: Gradients, wanted: int) -> Gradients | None:
        if not self._suits_a_program(context, given):
            return None
        saving = self._saving
        objects: list[Any] = [None] * saving.object_count
        for place, tensor in zip(saving.places, context.saved[: saving.old_count]):
            objects[place] = tensor
        objects += context.saved[saving.old_count :]
        present = sum(1 << k for k, x in enumerate(given) if x is not None)
        with self._function.store.lock:
            try:
                run = self.backward.prepared(present, wanted, context.sizes)
            except Exception as error:
                self._passes.failure = obstacle_of(error)
                return None
            try:
                found = run(objects, given)
            except Exception:  # a check has failed, and PyTorch will say why
                return None
        self._passes.compiled += found is not None
        return found

    def _changed_forms(self, context: Any) -> list[tuple[int, Any]]:
        """The user may have assigned to a tensor's `.data` since the forward pass."""
        pairs = enumerate(zip(context.saved, self._layouts.old_forms.at(context.sizes.symbols)))
        return [(k, form) for k, (x, form) in pairs if (x.shape, x.stride(), x.dtype) != form]

    def _by_pytorch(self, context: Any, given: Gradients, wanted: int) -> Gradients:
        saved = self.backward.without_padding(context.saved, context.sizes)
        for k, (shape, strides, dtype) in self._changed_forms(context):
            if saved[k].shape != shape:
                raise Error(
                    "A tensor's .data changed its shape since the forward pass. Repeat that pass."
                )
            saved[k] = torch.empty_strided(shape, strides, dtype=dtype).copy_(saved[k].detach())
        edges = [self.outputs[k] for k in self._saved_results]
        results = (
            dict(zip(edges, context.saved_tensors)) if edges and torch.is_grad_enabled() else {}
        )
        stretch, views = self._layouts.for_rebuilding(context.sizes.symbols)
        memory = Memory(list(zip(views, saved)))
        return Rebuilt(stretch, memory, context.anchors, results).gradients(given, wanted)


class CompiledCall(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        stretch: CompiledStretch,
        objects: list[Any],
        anchors: Any,
        sizes: Sizes,
        *_: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        context.stretch, context.anchors, context.sizes = stretch, anchors, sizes
        context.set_materialize_grads(False)
        return stretch.forward(context, objects)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, None, *context.stretch.gradients(context, gradients)
