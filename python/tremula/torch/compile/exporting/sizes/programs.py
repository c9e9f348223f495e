"""Builds the programs of a part, in the form that src/export runs."""

import functools
import operator
from collections.abc import Iterator

from tremula.core.sizes.fitting import Misfit
from tremula.core.sizes.formulas import Size, value_at
from tremula.core.sizes.padding import PaddedProgram
from tremula.core.sizes.varying import VaryingProgram
from tremula.core.values import Value, concat
from tremula.torch.compile.exporting.sizes import points
from tremula.torch.compile.exporting.sizes.conditions import Evaluation
from tremula.torch.compile.exporting.sizes.declared import Box
from tremula.torch.compile.exporting.sizes.parts import Part

_MOST_PROGRAMS = 4  # of a part
_LEAST_GAIN = 4  # a further program has this many times less work
_LITTLE_WORK = 1e8  # in picoseconds. Less than that is not worth a further program
_LEAST_BOUND = 4
_UNFORESEEN = "The export cannot run with these sizes. Export it with other ranges."


def _evaluated(varying: VaryingProgram, box: Box) -> Evaluation:
    return Evaluation(varying, points.all_points(box)[points.varying_in(box)])


def _bounds(varying: VaryingProgram, evaluation: Evaluation) -> list[int]:
    """For each symbol, one that neither the sizes nor the data can exceed. Raises Misfit."""
    bounds, samples = [], list(zip(*(x.series for x in varying.fitter.symbols)))
    for number, values in enumerate(evaluation.symbols):
        if values is not None:
            bounds.append(int(values.max()))
            continue
        among, line = varying.counts[number]
        if any(x[number] > value_at(among, x) for x in samples):
            raise Misfit("A size that depends on the data has no bound.", line)
        bounds.append(among if isinstance(among, int) else among.largest(bounds))
    return bounds


class BoxProgram(PaddedProgram):
    """It checks its own conditions, and its last output has the extents of all the others."""

    def __init__(self, varying: VaryingProgram, box: Box) -> None:
        """Raises Misfit."""
        self.box, evaluation = box, _evaluated(varying, box)
        super().__init__(varying, _bounds(varying, evaluation))

        def least(size: Size) -> int:
            values = evaluation.value_of(size)
            return 0 if values is None else int(values.min())

        if any(least(self._bound_of(x) - x) < 0 for x in varying.extents):
            raise Misfit("One of its sizes follows no simple formula.")
        self.least_outputs = [list(map(least, x.shape)) for x in varying.results]
        self.largest_outputs = [self._padded(x.shape) for x in varying.results]

    def _last_output(self) -> Value:
        fitter = self._varying.fitter
        conditions = [*fitter.conditions, *self.conditions]
        failures = [self._scalar(x) < 0 for x in conditions if not fitter.is_computed(x)]
        if failures:
            functools.reduce(operator.or_, failures).check_range(1, _UNFORESEEN)
        extents = [n for result in self._varying.results for n in result.shape] or [0]
        return concat([self._scalar(n).reshape([1]) for n in extents], 0)


def _halved(box: Box) -> Box:
    """Each size that varies still does."""
    counts = (max(-(-x[-1] // 2), _LEAST_BOUND, x.start + 1) - x.start + 1 for x in box)
    return tuple(values[:count] for values, count in zip(box, counts))


def _ever_smaller(part: Part) -> Iterator[Box]:
    @functools.cache
    def work(box: Box) -> int:
        return value_at(part.varying.work, _bounds(part.varying, _evaluated(part.varying, box)))

    box = last = part.box
    yield box
    while work(last) > _LITTLE_WORK and _halved(box) != box:
        box = _halved(box)
        if work(box) * _LEAST_GAIN <= work(last):
            yield (last := box)


def programs_of(part: Part) -> list[BoxProgram]:
    """The smallest comes first, so that small calls spend little on padding. Raises Misfit."""
    boxes = list(_ever_smaller(part))
    if len(boxes) > _MOST_PROGRAMS:
        step = (len(boxes) - 1) / (_MOST_PROGRAMS - 1)
        boxes = [boxes[round(k * step)] for k in range(_MOST_PROGRAMS)]
    return [BoxProgram(part.varying, box) for box in reversed(boxes)]
