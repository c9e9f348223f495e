"""The backward pass of one stretch, as programs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tremula.core.function import Function
from tremula.core.progress import CompileProgress
from tremula.torch.compile.autograd.functions import Gradients
from tremula.torch.compile.autograd.saving import Layouts, Saving, Sizes
from tremula.torch.compile.program import AnyLaunch, Launch, Program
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


class LoweredPass(NamedTuple):
    lowered: cache.Lowered
    given: tuple[View, ...]  # the buffers that the forward program has saved, and then the seeds
    layouts: list[View]  # of its results
    places: list[int]  # of the inputs whose gradients those are


def lowered_pass(saving: Saving, present: int, wanted: int) -> LoweredPass:
    """From the outputs that have a gradient, to the inputs that want one. Both are bits."""
    stretch = saving.stretch
    seeds = tuple(x.seed for k, x in enumerate(stretch.outputs) if present >> k & 1)
    absent = tuple(x.seed for k, x in enumerate(stretch.outputs) if not present >> k & 1)
    given = tuple(x for x in (*saving.views[saving.old_count :], *seeds) if not x.is_empty)
    gradients = tuple(x.gradient for x in stretch.inputs if x.gradient)
    results = {
        k: (x.gradient, x.layout)
        for k, x in enumerate(stretch.inputs)
        if x.gradient and not x.gradient.is_empty and x.outputs & present and wanted >> k & 1
    }
    request = given, seeds, absent, gradients, tuple(results.values())
    lowered = cache.lowered(Digest(stretch.tape), (), _replay, request)
    return LoweredPass(lowered, given, [layout for _, layout in results.values()], list(results))


class Backward:
    """Each pass has a program, which is compiled when it is first needed."""

    def __init__(self, function: Function[Program], layouts: Layouts) -> None:
        self._function, self.layouts = function, layouts
        # By the forward program's bounds, and then by the pass.
        self._launches: dict[tuple[int, ...], dict[tuple[int, int], tuple[Any, list[int]]]] = {}
        self._input_count = len(layouts.saving.stretch.inputs)
        self._has_values = [not x.seed.is_empty for x in layouts.saving.stretch.outputs]
        self.all_inputs = (1 << self._input_count) - 1

    @property
    def programs(self) -> list[Program]:
        return [launch.program for x in self._launches.values() for launch, _ in x.values()]

    def prepared(
        self, present: int, wanted: int, sizes: Sizes
    ) -> Callable[[list[Any], Gradients], Any]:
        """Raises Error, if it cannot be compiled."""
        launches = self._launches.setdefault(sizes.bounds, {})
        if (present, wanted) not in launches:
            if len(launches) >= _MOST_PARTIAL_PROGRAMS and wanted != self.all_inputs:
                return self.prepared(present, self.all_inputs, sizes)
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                launches[present, wanted] = self._compile(present, wanted, sizes)
        launch, places = launches[present, wanted]
        return lambda objects, gradients: self._run(launch, places, sizes, objects, gradients)

    def without_padding(self, saved: list[torch.Tensor], sizes: Sizes) -> list[torch.Tensor]:
        """The saved tensors, with their elements where PyTorch would have them."""
        return list(saved)

    def _compile(self, present: int, wanted: int, sizes: Sizes) -> tuple[AnyLaunch, list[int]]:
        """Also gives the places of the inputs that get a gradient."""
        saving = self.layouts.saving
        lowered, given, layouts, places = lowered_pass(saving, present, wanted)
        return Launch(self._function, lowered, given, layouts, saving.object_count), places

    def _accepts(self, launch: Any, sizes: Sizes) -> bool:
        """If so, its next run has these sizes."""
        return True

    def _run(
        self, launch: Any, places: list[int], sizes: Sizes, objects: list[Any], gradients: Gradients
    ) -> list[torch.Tensor | None] | None:
        """None, with nothing done, for odd sizes or tensors that now share memory differently."""
        if not self._accepts(launch, sizes):
            return None
        seeds = self.layouts.seeds.at(sizes.symbols)
        for gradient, seed, has_values in zip(gradients, seeds, self._has_values):
            if gradient is not None and has_values:
                objects.append(_in_layout(gradient, seed))
        first = len(objects)
        if not launch(objects):
            return None
        results: list[torch.Tensor | None] = [None] * self._input_count
        for place, layout in self.layouts.empty_gradients.at(sizes.symbols):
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
    replay.graph.check_assumptions()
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
