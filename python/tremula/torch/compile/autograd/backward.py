"""The backward pass of one stretch, as programs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tremula.core.function import Function
from tremula.core.progress import CompileProgress
from tremula.torch.compile.autograd.functions import Gradients
from tremula.torch.compile.autograd.graph import Stretch
from tremula.torch.compile.program import Launch, Program
from tremula.torch.tape import cache
from tremula.torch.tape.digest import Digest
from tremula.torch.tape.entries import Operation, Tape, View, made_by

if TYPE_CHECKING:
    from tremula.torch.tape.replay import Replay

_MOST_PARTIAL_PROGRAMS = 3  # past that, a pass computes the gradients that nobody wants too


def _in_layout(gradient: torch.Tensor, view: View) -> torch.Tensor:
    if gradient.stride() == view.strides and not (gradient.is_conj() or gradient.is_neg()):
        return gradient
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype).copy_(gradient)


class Backward:
    """There is a program for each set of outputs that have a gradient, and inputs that want one.

    Each is compiled when it is first needed. Sets are given as bits.
    """

    def __init__(
        self,
        function: Function[Program],
        stretch: Stretch,
        given: Sequence[View],
        object_count: int,
    ) -> None:
        """`given` are the buffers that the forward program has saved."""
        self._function, self._stretch, self._given = function, stretch, given
        self._object_count = object_count
        self._launches: dict[tuple[int, int], tuple[Launch, list[int]]] = {}
        inputs = enumerate(stretch.inputs)
        self._empty = [(k, x.layout) for k, x in inputs if x.gradient and x.gradient.is_empty]
        self.all_inputs = (1 << len(stretch.inputs)) - 1

    @property
    def programs(self) -> list[Program]:
        return [launch.program for launch, _ in self._launches.values()]

    def prepared(self, present: int, wanted: int) -> Callable[[list[Any], Gradients], Any]:
        """Raises Error, if it cannot be compiled."""
        if (present, wanted) not in self._launches:
            if len(self._launches) >= _MOST_PARTIAL_PROGRAMS and wanted != self.all_inputs:
                return self.prepared(present, self.all_inputs)
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                self._launches[present, wanted] = self._compile(present, wanted)
        launch, places = self._launches[present, wanted]
        return lambda objects, gradients: self._run(launch, places, objects, gradients)

    def _compile(self, present: int, wanted: int) -> tuple[Launch, list[int]]:
        """Also gives the places of the inputs that get a gradient."""
        stretch = self._stretch
        seeds = tuple(x.seed for k, x in enumerate(stretch.outputs) if present >> k & 1)
        absent = tuple(x.seed for k, x in enumerate(stretch.outputs) if not present >> k & 1)
        given = tuple(x for x in (*self._given, *seeds) if not x.is_empty)
        gradients = tuple(x.gradient for x in stretch.inputs if x.gradient)
        results = {
            k: (x.gradient, x.layout)
            for k, x in enumerate(stretch.inputs)
            if x.gradient and not x.gradient.is_empty and x.outputs & present and wanted >> k & 1
        }
        request = given, seeds, absent, gradients, tuple(results.values())
        lowered = cache.lowered(Digest(stretch.tape), (), _replay, request)
        layouts = [layout for _, layout in results.values()]
        return Launch(self._function, lowered, given, layouts, self._object_count), list(results)

    def _run(
        self, launch: Launch, places: list[int], objects: list[Any], gradients: Gradients
    ) -> list[torch.Tensor | None] | None:
        """None, with nothing done, if the saved tensors now share memory in another way."""
        for gradient, output in zip(gradients, self._stretch.outputs):
            if gradient is not None and not output.seed.is_empty:
                objects.append(_in_layout(gradient, output.seed))
        first = len(objects)
        if not launch(objects):
            return None
        results: list[torch.Tensor | None] = [None] * len(self._stretch.inputs)
        for place, layout in self._empty:
            results[place] = torch.empty(layout.shape, dtype=layout.dtype)
        for place, gradient in zip(places, objects[first:]):
            results[place] = gradient
        return results


def _replay(
    tape: Tape,
    generators: Sequence[torch.Generator],
    given: Sequence[View],
    seeds: Sequence[View],
    absent_seeds: Sequence[View],
    gradients: Sequence[View],
    results: Sequence[tuple[View, View]],
) -> cache.Lowered:
    """Each of the `results` is one of the `gradients`, and the layout to give it in."""
    from tremula.torch.tape.replay import Replay  # a run from the cache does without it

    replay = Replay(tape, generators)
    replay.bind(gradients)
    for view in given:
        replay.add_input(view)
    _play(replay, seeds, absent_seeds)
    values = [replay.value_of(x).permute(layout.as_real.memory_order) for x, layout in results]
    ir = replay.finish(values)
    return cache.Lowered(ir, replay.inputs, replay.variables, set(), replay.host_functions)


def _play(replay: "Replay", seeds: Sequence[View], absent_seeds: Sequence[View]) -> None:
    """Autograd skips what comes only from outputs that have no gradient. Zeros stand for it."""
    live = {view.buffer for view in seeds}
    zeros = [view for view in absent_seeds if view.buffer not in live]
    skipped = {view.buffer for view in zeros}
    if not skipped:
        with CompileProgress(show_bar=True) as progress:
            replay.play(replay.tape.entries, progress)
        return
    _define_as_zeros(replay, zeros)
    for entry in replay.tape.entries:
        operands, made = {view.buffer for view in entry.operands}, made_by(entry)
        buffers = {view.buffer for view in made}
        if operands & live:
            live, skipped = live | buffers, skipped - buffers
        elif operands & skipped and isinstance(entry, Operation):
            skipped |= buffers
            _define_as_zeros(replay, made)
            continue
        replay.play([entry])


def _define_as_zeros(replay: "Replay", views: Sequence[View]) -> None:
    for view in views:
        if not view.is_empty:
            replay.define(view, replay.graph.full(view.as_real.shape, 0, view.as_real.dtype))
