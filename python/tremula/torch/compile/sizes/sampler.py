"""Decides when a function's sizes vary, and which of its recorded calls make a family."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from tremula.core.sizes.fitting import FEWEST_SAMPLES, Misfit
from tremula.core.sizes.varying import first_difference
from tremula.torch.compile.case import Arguments, Case
from tremula.torch.compile.costs import Work
from tremula.torch.compile.forward import Forward
from tremula.torch.compile.policy import History
from tremula.torch.compile.sizes.family import Family, layout_of, layouts_in
from tremula.torch.obstacles import Kind, Obstacle, obstacle_of
from tremula.torch.tape.entries import Assumption, Entry
from tremula.torch.tape.shape_rules import answers_of

_MOST_SAMPLES = 12  # that are kept
_MOST_FUTILE = 10  # samples in a row that make no family
_MOST_FAILURES = 3  # in a row: obstacles, pinned sizes, and samples that no formulas fit
_ENOUGH_PEERS = 6  # even if a size has only two values in them
_PAD = "Pad that size to a few fixed values."


def step_of(entry: Entry) -> Hashable:
    """What must be the same at all sizes."""
    if isinstance(entry, Assumption):
        return entry.is_size or entry.values.checksum
    return getattr(entry, "name", type(entry).__name__)


class Sample:
    def __init__(self, case: Case) -> None:
        assert case.outcome
        self.case, self.forward = case, Forward(case.outcome)
        self.layouts = layouts_in(case.outcome)
        self.steps = list(map(step_of, case.outcome.tape.entries))
        calls = len(case.outcome.prediction.calls)
        backward = [list(map(step_of, x.stretch.tape.entries)) for x in self.forward.savings]
        answers = answers_of(case.outcome.shapings)
        self.form = self.steps, backward, answers, case.outcome.node_count, calls
        self.varying_nodes: Sequence[int] = ()  # of the family that has its guard, if one does

    def match(self, arguments: Arguments) -> list[Any] | None:
        """Whatever the sizes are."""
        self.case.guard.allow_other_sizes(self.layouts)
        try:
            return self.case.match(arguments)
        finally:
            self.case.guard.allow_other_sizes(self.varying_nodes)

    def repeats_in(self, objects: list[Any]) -> bool:
        """Whether a call that it matches would show nothing new."""
        is_same = all(layout_of(objects[node]) == x for node, x in self.layouts.items())
        return is_same and not self.case.takes_sizes_from_data

    def pin_against(self, other: "Sample") -> str | None:
        """The line that pinned an integer, if that is where the two part."""
        place = next((k for k, (a, b) in enumerate(zip(self.steps, other.steps)) if a != b), None)
        if place is not None:
            mine, theirs = (x.forward.outcome.tape.entries[place] for x in (self, other))
            if isinstance(mine, Assumption) and isinstance(theirs, Assumption):
                return None if mine.view.dtype == torch.bool else mine.origin.line
        return None


class Sampler:
    def __init__(self, history: History) -> None:
        self.history, history.is_for_samples = history, True
        self.pinned_lines: dict[str, None] = {}
        self.obstacle: Obstacle | None = None  # once it has given up
        self.work: Work | None = None  # of the last sample
        self.missed = self.calls_before = 0  # since the last family, and compiled before it
        self._samples: list[Sample] = []
        self._futile = self._failures = 0

    def peers_of(self, arguments: Arguments, settings: Any) -> list[Sample] | None:
        """The samples that read what this call would, but for sizes. None if it repeats one."""
        peers = []
        for sample in self._samples:
            objects = sample.match(arguments) if sample.case.settings == settings else None
            if objects is not None and sample.repeats_in(objects):
                return None
            if objects is not None:
                peers.append(sample)
        return peers

    def add(self, case: Case, peers: Sequence[Sample]) -> Family | None:
        """A call that was recorded as a sample. It may complete a family."""
        self._futile, self.work = self._futile + 1, case.work
        family, obstacle = None, case.obstacle
        try:
            family, obstacle = (None, obstacle) if obstacle else self._add(Sample(case), peers)
        except Misfit as error:
            obstacle = Obstacle(Kind.SIZE, f"Its sizes vary. {error.message}", _PAD, error.location)
        except Exception as error:
            obstacle = obstacle_of(error)
        if family:
            self._futile = self._failures = 0
        self._failures += obstacle is not None
        # One that is no matter of sizes would only come again.
        self._failures += bool(case.obstacle) and self.history.repeated_obstacles > 0
        if self._failures >= _MOST_FAILURES or self._futile >= _MOST_FUTILE:
            cause = "Its sizes vary, and its work is seldom the same for two of them."
            self.obstacle, self._samples = obstacle or Obstacle(Kind.SIZE, cause, _PAD, ""), []
        return family

    def _add(self, new: Sample, peers: Sequence[Sample]) -> tuple[Family | None, Obstacle | None]:
        self._samples = [*self._samples[1 - _MOST_SAMPLES :], new]
        alike = [x for x in peers if x.form == new.form]
        lines = [line for x in peers if (line := new.pin_against(x)) is not None]
        self.pinned_lines.update(dict.fromkeys(lines))
        if lines and not alike:
            cause = "Python uses a size that varies for more than arithmetic or comparisons."
            return None, Obstacle(Kind.SIZE, cause, _PAD, lines[-1])
        if len(alike) + 1 < FEWEST_SAMPLES:
            return None, None
        ir = new.forward.lowered.ir
        differences = [first_difference(ir, x.forward.lowered.ir) for x in alike]
        same = [x.forward for x, line in zip(alike, differences) if line is None]
        if len(same) + 1 < FEWEST_SAMPLES:
            if len(alike) < _ENOUGH_PEERS and same:
                return None, None
            line = next(filter(None, differences), "")
            raise Misfit("An operator works differently at each of them.", line)
        family = Family([*same, new.forward])
        if family.fitter.may_be_coincidence and len(same) + 1 < _ENOUGH_PEERS:
            return None, None
        new.varying_nodes = family.nodes
        new.case.guard.allow_other_sizes(family.nodes)
        return family, None
