"""The backward passes through a family's results, which run at their forward calls' bounds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tremula.core.function import Function
from tremula.core.sizes.bounds import with_counts
from tremula.core.sizes.fitting import all_hold
from tremula.core.sizes.formulas import Formula, value_at
from tremula.core.sizes.varying import Shape, VaryingProgram
from tremula.torch.compile.autograd.backward import Backward, LoweredPass, lowered_pass
from tremula.torch.compile.autograd.join import FittedGraph, Join
from tremula.torch.compile.autograd.saving import Layouts, Sizes
from tremula.torch.compile.forward import Forward
from tremula.torch.compile.program import Program, without_collections
from tremula.torch.compile.sizes.launch import PaddedLaunch, VaryingCall

_TO_KEEP_AN_ELEMENT = 1000  # picoseconds. It goes to fresh memory, and is cold when it is read


class FittedPass(NamedTuple):
    call: VaryingCall
    last: LoweredPass  # of its samples


class VaryingStretch:
    """Each of its backward passes is fitted once, whatever the bounds."""

    def __init__(self, layouts: Layouts, forward: VaryingCall) -> None:
        """Raises Misfit or Refusal, unless the whole pass can be fitted."""
        self.layouts, self._fitter = layouts, forward.program.fitter
        saving = layouts.saving
        outputs = [place - saving.object_count for place in saving.places[saving.old_count :]]
        # The shapes of the saved tensors that keep their padding, by their places among the new.
        self.kept: dict[int, Shape] = {
            k: forward.kept_outputs[x] for k, x in enumerate(outputs) if x in forward.kept_outputs
        }
        self._passes: dict[tuple[int, int], FittedPass] = {}
        counts = len(saving.stretch.outputs), len(saving.stretch.inputs)
        self.whole = self.fitted(*[(1 << count) - 1 for count in counts]).call.program

    def fitted(self, present: int, wanted: int) -> FittedPass:
        if (present, wanted) not in self._passes:
            passes = [lowered_pass(x, present, wanted) for x in self.layouts.samples]
            lowered = [x.lowered for x in passes]
            program = VaryingProgram([x.ir for x in lowered], self._fitter.copy())
            call = VaryingCall(program, lowered, [x.layouts for x in passes], ())
            program.fitter.hold_to_samples()
            first = len(lowered[-1].inputs)
            call.kept_inputs = {first + k: shape for k, shape in self.kept.items()}
            self._passes[present, wanted] = FittedPass(call, passes[-1])
        return self._passes[present, wanted]


class _CheckedLaunch(PaddedLaunch):
    def add_conditions(self, varying: VaryingProgram, bounds: Sequence[int]) -> None:
        """Those that a ladder and a family see to for a forward call."""
        fitter = varying.fitter
        used = sorted({k for extent in varying.extents for k in extent.symbols})
        limits = [bounds[k] - Formula.symbol(k) for k in used]
        conditions = [x for x in (*fitter.conditions, *limits) if isinstance(x, Formula)]
        self.conditions += [x for x in conditions if not fitter.is_computed(x)]


class VaryingBackward(Backward):
    def __init__(self, function: Function[Program], stretch: VaryingStretch) -> None:
        super().__init__(function, stretch.layouts)
        self._varying = stretch

    @without_collections()
    def _compile(self, present: int, wanted: int, sizes: Sizes) -> tuple[PaddedLaunch, list[int]]:
        call, last = self._varying.fitted(present, wanted)
        bounds = with_counts(call.program, sizes.bounds)
        first_free = self.layouts.saving.object_count
        launch = _CheckedLaunch(self._function, call, bounds, last.given, first_free)
        launch.add_conditions(call.program, bounds)
        return launch, last.places

    def _accepts(self, launch: PaddedLaunch, sizes: Sizes) -> bool:
        if not all_hold(launch.conditions, sizes.symbols):
            return False
        launch.set_sizes(sizes.symbols)
        return True

    def without_padding(self, saved: list[torch.Tensor], sizes: Sizes) -> list[torch.Tensor]:
        saved, first = list(saved), self.layouts.saving.old_count
        for k, shape in self._varying.kept.items() if saved else ():
            box = tuple(slice(value_at(extent, sizes.symbols)) for extent in shape)
            saved[first + k] = saved[first + k][box].contiguous()
        return saved


class VaryingGraph:
    """The autograd graph of a family's results."""

    def __init__(self, samples: Sequence[Forward], forward: VaryingCall) -> None:
        """Raises Misfit or Refusal. The forward program takes on the backward passes' work, and
        those of their conditions that a call can check beforehand."""
        program, fitter = forward.program, forward.program.fitter
        self._fitted = FittedGraph(samples, fitter.fit)
        self._stretches = [VaryingStretch(x, forward) for x in self._fitted.stretches]
        brought = sum(not x.is_computed for x in fitter.symbols)
        program.work += _TO_KEEP_AN_ELEMENT * sum(map(math.prod, forward.kept_outputs.values()))
        for stretch in self._stretches:
            if not stretch.whole.counts:
                program.work += stretch.whole.work
            for condition in stretch.whole.fitter.conditions:
                if max(condition.symbols) < brought:
                    fitter.require(0, condition)

    def join(self, function: Function[Program]) -> Join:
        return Join(function, self._fitted, [VaryingBackward(function, x) for x in self._stretches])
