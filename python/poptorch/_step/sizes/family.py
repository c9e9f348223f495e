"""The captures that are instances of one template, and what padding costs each of them.

Times are in microseconds. They come from counts and not from a clock, so that a seeded run repeats
bit for bit.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from tremula.core.sizes.bounds import Ladder
from tremula.core.sizes.fitting import all_hold
from tremula.core.sizes.formulas import value_at
from tremula.core.sizes.instances import Instance, PaddedTemplate, Template
from tremula.inspection import VaryingSize
from tremula.torch import structures
from tremula.torch.state.export import MicroBatch

_PICOSECONDS = 1e6  # in a microsecond
_FOR_A_COMPILATION, _TO_COMPILE_A_NODE = 100_000, 300
_FOR_A_CALL, _TO_PAD_A_CALL = 100, 100
_FOR_MASKS = 0.05  # of the work
_LEAST_SHARE = 1 / 16  # of the calls, for a program of one's own; so few have one at a time


class Family:
    def __init__(self, outline: Hashable, samples: Sequence[MicroBatch]) -> None:
        """Raises Misfit."""
        self.outline, self._arguments = outline, samples[-1].arguments
        self.template = Template([x.program for x in samples])
        self.price = _FOR_A_COMPILATION + _TO_COMPILE_A_NODE * len(self.template)
        self.ladder = Ladder[PaddedTemplate](self.template, _FOR_A_CALL)
        self.is_closed = False  # to further bounds, since some could not be compiled
        self.calls = 0
        count = len(self.template.axes)
        self.used, self.padded = [0] * count, [0] * count  # each symbol's sums over all calls

    def work_at(self, symbols: Sequence[int]) -> float:
        return value_at(self.template.work, symbols) / _PICOSECONDS

    def varying_sizes(self, parameters: Sequence[str]) -> list[VaryingSize]:
        """`parameters` has the names of those of `forward`."""
        leaves = map(structures.named_leaves, self._arguments, parameters)
        names = dict(enumerate(name for each in leaves for name, _ in each))
        return [
            VaryingSize(
                f"{names.get(place, 'array')}.shape[{axis}]",
                sorted({rung.bounds[k] for rung in self.ladder.rungs}),
                self.used[k],
                self.padded[k],
            )
            for k, (place, axis) in enumerate(self.template.axes)
        ]


class Member:
    """It pays for a compilation once padding has cost as much: for tighter bounds along with the
    members near it, and alone for its exact sizes."""

    def __init__(self, family: Family, instance: Instance) -> None:
        self.family, self.instance = family, instance
        self.deserves_own_program = False
        self.due_bounds: list[int] | None = None
        self.program: Any = None  # that it last used
        self._work = family.work_at(instance.symbols)
        self._calls, self._calls_before, self._regret = 0, family.calls, 0.0
        self._graph: PaddedTemplate | None = None

    @property
    def is_due(self) -> bool:
        return self.deserves_own_program or self.due_bounds is not None

    def rung(self) -> PaddedTemplate | None:
        """The quickest that serves it."""
        best = self.family.ladder.best_for(self.instance.symbols)[0]
        is_new = best and best.program is not self._graph
        if best and is_new and all_hold(best.program.conditions, self.instance.symbols):
            self._graph = best.program
        return self._graph

    def look_for_bounds(self, micro_batches: int) -> None:
        """Tells the ladder of a call, which would need a compilation if no bounds served it."""
        family = self.family
        if not family.is_closed:
            price = family.price / micro_batches
            self.due_bounds = family.ladder.next_bounds(self.instance.symbols, price, price)

    def note_call(self, bounds: Sequence[int], work: float, micro_batches: int) -> None:
        """`work` is that of a micro-batch at these bounds."""
        family = self.family
        self._calls, family.calls = self._calls + 1, family.calls + 1
        for k, (size, bound) in enumerate(zip(self.instance.symbols, bounds)):
            family.used[k] += size
            family.padded[k] += bound
        self._regret += _TO_PAD_A_CALL + micro_batches * ((1 + _FOR_MASKS) * work - self._work)
        if self._calls > 1:  # the first has been noted as it joined
            share = (self._calls - 1) / (family.calls - self._calls_before)
            is_frequent = share >= _LEAST_SHARE and self._calls > 1 / _LEAST_SHARE
            self.deserves_own_program = is_frequent and self._regret >= family.price
            self.look_for_bounds(micro_batches)
