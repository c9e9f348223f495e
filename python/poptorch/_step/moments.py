"""The optimizer's state in a store, weight by weight."""

import collections
from collections.abc import Iterable

import torch

from poptorch._step.settings import OptimizerStructure
from tremula.core.store import Role, Store
from tremula.torch.dtypes import as_real
from tremula.torch.state.module_copy import variable_name
from tremula.torch.state.variables import Variables

Moments = dict[str, dict[str, torch.Tensor]]  # by weight, then by the engine's name or "step"

_FIRST_COUNTER = "optimizer/step"


def state_variable(moment: str, weight: str) -> str:
    return f"optimizer/{moment}/{variable_name(weight)}"


class OptimizerState:
    """Weights that have had the same steps share a counter, and so the work of correcting bias."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.counters: dict[str, str] = {}  # each weight's variable

    def _steps(self) -> dict[str, float]:
        variables = Variables(self._store, Role.optimizer)
        values = {
            c: float(variables.read(c)) for c in {*self.counters.values()} & {*variables.held}
        }
        return {name: values.get(counter, 0) for name, counter in self.counters.items()}

    def _regroup(self, steps: dict[str, float], apart: set[str]) -> None:
        """Splits the counters whose weights differ in their steps, or in being `apart`."""
        groups = collections.defaultdict(list)
        for name, count in steps.items():
            groups[self.counters.get(name), count, name in apart].append(name)
        unclaimed = set(self.counters.values())
        total = len(unclaimed)
        for (counter, count, _), names in groups.items():
            if counter in unclaimed:
                unclaimed.remove(counter)
            else:
                counter, total = _FIRST_COUNTER + (f"/{total}" if total else ""), total + 1
            self.counters |= dict.fromkeys(names, counter)
            value = torch.tensor(count, dtype=torch.float64, device="cpu")
            self._store.write(counter, value, Role.optimizer)

    def counters_for(self, trained: list[str], structure: OptimizerStructure) -> dict[str, str]:
        """For a program that trains just these weights."""
        if structure.counts_steps:
            self._regroup(dict.fromkeys(trained, 0.0) | self._steps(), set(trained))
        else:
            self.counters |= dict.fromkeys(trained, _FIRST_COUNTER)
        return {name: self.counters[name] for name in trained}

    def adopt(self, counters: dict[str, str], trained: Iterable[str]) -> None:
        """After the variables of an export were written. It may name no counters."""
        self.counters = counters or dict.fromkeys([*trained, *self.held()], _FIRST_COUNTER)

    def held(self) -> dict[str, dict[str, str]]:
        """The variables of each weight's moments."""
        found = collections.defaultdict[str, dict[str, str]](dict)
        for variable in self._store.variables(Role.optimizer):
            moment, _, weight = variable.removeprefix("optimizer/").partition("/model/")
            if weight:
                found[weight][moment] = variable
        return dict(found)

    def read(self, structure: OptimizerStructure, weights: dict[str, torch.Tensor]) -> Moments:
        read = Variables(self._store, Role.optimizer).read
        moments = {name: {m: read(v) for m, v in own.items()} for name, own in self.held().items()}
        for name in moments.keys() & {name for name, x in weights.items() if x.is_complex()}:
            moments[name] = {m: torch.view_as_complex(x) for m, x in moments[name].items()}
        for name, count in () if structure.is_traced else self._steps().items():
            step = torch.tensor(count, dtype=torch.float64, device="cpu")
            moments.setdefault(name, {})["step"] = step
        return moments

    def write(
        self, moments: Moments, structure: OptimizerStructure, weights: dict[str, torch.Tensor]
    ) -> None:
        """Also those that no program uses yet."""
        variables, steps = Variables(self._store, Role.optimizer), {}
        for name, own in moments.items():
            for moment, value in own.items():
                if moment == "step" and not structure.is_traced:
                    steps[name] = float(value.flatten()[0])
                    continue
                if not structure.is_traced:
                    value = as_real(value).to(
                        structure.moment_type(moment, weights[name].dtype.to_real())
                    )
                variables.write(state_variable(moment, name), value, Role.optimizer)
        if steps and not structure.counts_steps:
            steps = dict.fromkeys(self.counters, max(steps.values()))
        if steps:
            self._regroup(self._steps() | steps, set())
