"""A family's case and its variant, which compiles programs as its sizes call for them."""

import math
from collections.abc import Sequence
from typing import Any

from tremula.core.function import Function
from tremula.core.sizes.bounds import Ladder
from tremula.core.sizes.fitting import all_hold
from tremula.inspection import VaryingSize
from tremula.torch.compile import costs
from tremula.torch.compile.budget import Budget
from tremula.torch.compile.case import Arguments, Case
from tremula.torch.compile.outputs import Maker
from tremula.torch.compile.prediction import Prediction
from tremula.torch.compile.program import Program, without_collections
from tremula.torch.compile.sizes.family import Family
from tremula.torch.compile.sizes.launch import PaddedLaunch
from tremula.torch.compile.variant import Variant

_PROGRAMS_ON_CREDIT = 3  # since a few samples seldom show how large the sizes get
_LIKELY_SAVING = 1.5  # of a whole step, times the one that is sure


class FamilyVariant(Variant):
    _launch: PaddedLaunch

    def __init__(self, function: Function[Program], family: Family, overhead: float) -> None:
        join = family.backward.join(function) if family.backward else None
        super().__init__(function, family.samples[-1], join)
        self._family = family
        self.ladder: Ladder[PaddedLaunch] = Ladder(family.call.program, overhead)
        self._bounds: Sequence[int] = ()  # of the launch
        count = len(family.fitter.symbols)
        self.used, self.padded = [0] * count, [0] * count  # each symbol's sums over all calls

    @property
    def programs(self) -> list[Program]:
        backward = self._join.programs if self._join else []
        return [rung.program.program for rung in self.ladder.rungs] + backward

    @without_collections()
    def compile(self, bounds: Sequence[int]) -> None:
        first_free = self._family.samples[-1].outcome.first_output
        launch = PaddedLaunch(self._function, self._family.call, bounds, [], first_free)
        self.ladder.add(bounds, launch)

    def prepare(self, symbols: Sequence[int]) -> float:
        """For a call with these sizes. Gives the time that padding wastes, or infinity."""
        rung, waste = self.ladder.best_for(symbols)
        if rung is None or not all_hold(rung.program.conditions, symbols):
            return math.inf
        self._launch, self._bounds = rung.program, rung.bounds
        self._launch.set_sizes(symbols)
        return waste

    def _current_makers(self) -> Sequence[tuple[int, Maker]]:
        for k, (size, bound) in enumerate(zip(self._launch.symbols, self._bounds)):
            self.used[k] += size
            self.padded[k] += bound
        return self._family.makers.at(self._launch.symbols)

    def _current_sizes(self) -> tuple[Sequence[int], tuple[int, ...]]:
        return self._launch.symbols, tuple(self._bounds)


class FamilyCase(Case):
    variant: FamilyVariant | None

    def __init__(self, last_sample: Case, family: Family) -> None:
        vars(self).update(vars(last_sample))
        self.family: Family = family
        self.takes_sizes_from_data = False  # it has nothing to gain from becoming a family
        self._symbols: tuple[int, ...] = ()  # of the call that it last matched
        self._credit = 0  # the programs that it may still make in debt

    def match(self, arguments: Arguments) -> list[Any] | None:
        objects = super().match(arguments)
        symbols = None if objects is None else self.family.symbols_in(objects)
        if symbols is None:
            return None
        self._symbols = symbols
        return objects

    def prediction(self) -> Prediction:
        return self.family.prediction(self._symbols)

    def compile(self, function: Function[Program], budget: Budget, is_on_credit: bool) -> None:
        """Its programs come as `is_ready` finds them due."""
        self.variant = FamilyVariant(function, self.family, self.work.overhead)
        self._full_saving = self.work.saving(self.variant.fallbacks, self.variant.draws)
        self._full_saving -= costs.FOR_A_VARYING_STRETCH * self.work.stretches
        self.saving, self._credit = self._full_saving, _PROGRAMS_ON_CREDIT * is_on_credit

    def is_ready(self, budget: Budget) -> bool:
        assert self.variant
        likely = self._full_saving * (1 if self.work.stretches else _LIKELY_SAVING)
        saving = math.inf if budget.is_unlimited else likely
        bounds = self.variant.ladder.next_bounds(self._symbols, saving, self.work.compiling)
        if bounds is not None and (self._credit > 0 or budget.covers()):
            self._credit -= 1
            budget.spend(self.work.compiling)
            self.variant.compile(bounds)
        waste = self.variant.prepare(self._symbols)
        self.saving = self._full_saving - min(waste, self._full_saving)
        return waste < saving

    def varying_sizes(self) -> list[VaryingSize]:
        if not self.variant:
            return []
        family, variant, names = self.family, self.variant, []
        for place, axis in family.axes:
            source = self.guard.sources[family.nodes[place]]
            rank = family.ranks[place]
            names.append(f"{source}.{'shape' if axis < rank else 'stride()'}[{axis % rank}]")
        names += [f"the size computed at {x.line}" for x in family.call.program.counts.values()]
        return [
            VaryingSize(
                name,
                sorted({rung.bounds[k] for rung in variant.ladder.rungs}),
                variant.used[k],
                variant.padded[k],
            )
            for k, name in enumerate(names)
        ]
