"""Divides the declared ranges into parts, in each of which one varying program holds.

Most functions need one part. A branch on a size makes two, as does a slice that it cuts short.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from tremula.core.sizes.fitting import FEWEST_SAMPLES, Fitter, Misfit
from tremula.core.sizes.formulas import Formula
from tremula.core.sizes.varying import VaryingProgram
from tremula.torch.compile.exporting.recorded import EmptyResult, outside_the_call
from tremula.torch.compile.exporting.sizes import points
from tremula.torch.compile.exporting.sizes.conditions import Evaluation, Failure
from tremula.torch.compile.exporting.sizes.declared import Axis, Box, Declared, Point
from tremula.torch.compile.exporting.sizes.samples import Caller, Sample
from tremula.torch.tape.shape_rules import Rules

MOST_PARTS = 16
_MOST_SAMPLES = 16  # that are spread over one part
_OTHER_WORK = "Its work is not the same at all of its sizes."


@dataclasses.dataclass
class Part:
    box: Box
    varying: VaryingProgram  # its first symbols are the sizes that vary in the box
    samples: list[Sample]
    odd_points: list[Point] = dataclasses.field(default_factory=list)  # of unlike samples


@outside_the_call()
def _fitted(box: Box, samples: list[Sample], declared: Declared) -> Part:
    """Raises Misfit. Axes of one are allowed, since plain calls are later compared there."""
    fitter, sizes = Fitter(least_extent=1), list[int | Formula](x.start for x in box)
    for size in points.varying_in(box):
        sizes[size] = fitter.add_symbol(tuple(x.point[size] for x in samples), is_computed=False)
    for axis in (x for shape in declared.shapes() for x in shape if isinstance(x, Axis)):
        fitter.state([axis.at(x.point) for x in samples], axis.at(sizes))
    rules = Rules([x.shapings for x in samples], fitter)
    rules.apply_known()
    varying = VaryingProgram([x.program for x in samples], fitter, rules.apply_known)
    rules.apply_all()
    return Part(box, varying, samples)


def _add_to_group(sample: Sample, groups: list[list[Sample]]) -> None:
    for group in groups:
        if sample.difference(group[0]) is None:
            return group.append(sample)
    groups.append([sample])


def _tells_sizes_apart(samples: Sequence[Sample], sizes: Sequence[int]) -> bool:
    """Each size must take enough values, and none may follow from the others."""
    rows = [[x.point[size] for x in samples] for size in sizes]
    matrix = torch.tensor([*rows, [1] * len(samples)], dtype=torch.float64)
    is_free = torch.linalg.matrix_rank(matrix) == len(matrix)
    return bool(is_free) and all(len(set(row)) >= FEWEST_SAMPLES for row in rows)


def _with_range(box: Box, size: int, values: range) -> Box:
    return (*box[:size], values, *box[size + 1 :])


def _cut_out(box: Box, grid: torch.Tensor, failure: Failure) -> list[Box] | None:
    """The range of one size in which it fails, and the rest. None if it follows no one size."""
    for size in points.varying_in(box):
        values, whole = grid[size], box[size]
        first, last = map(int, values[failure.where].aminmax())
        if first == last or failure.where[(first <= values) & (values <= last)].all():
            ranges = range(whole.start, first), range(first, last + 1), range(last + 1, whole.stop)
            boxes = [_with_range(box, size, x) for x in ranges if x]
            if len(boxes) > 1:
                return boxes
    return None


class _Divider:
    def __init__(self, caller: Caller) -> None:
        self._caller, self._count = caller, 1

    def parts_of(self, box: Box) -> list[Part]:
        try:
            found = self._part_or_boxes(box)
        except Misfit as misfit:
            # A size with few values can have a program for each.
            size = min(points.varying_in(box), key=lambda size: len(box[size]), default=None)
            if size is None or not self._has_room_for(len(box[size])):
                raise misfit from None
            found = [_with_range(box, size, range(n, n + 1)) for n in box[size]]
        if isinstance(found, Part):
            return [found]
        self._count += len(found) - 1
        return [part for each in found for part in self.parts_of(each)]

    def _has_room_for(self, boxes: int) -> bool:
        return self._count + boxes - 1 <= MOST_PARTS

    def _part_or_boxes(self, box: Box) -> Part | list[Box]:
        part, odd_points = self._first_fit(box)
        with outside_the_call():
            grid = points.all_points(box)
        while failure := self._first_failure(part, grid):
            for end in (0, -1):  # the smallest sizes are often special
                point = tuple(grid[:, failure.where][:, end].tolist())
                sample = self._caller.sample_at(point)
                if (line := sample.difference(part.samples[-1])) is None:
                    break
            if line is None and (better := self._with_sample(part, sample)):
                part = better  # the condition only marked a guess
                continue
            boxes = _cut_out(box, grid, failure)
            if boxes is None or not self._has_room_for(len(boxes)):
                cause = f"With {self._caller.declared.words_for(point)}: It does other work than "
                cause += f"with {self._caller.declared.words_for(part.samples[-1].point)}."
                raise Misfit(cause, failure.line or line or "")
            return boxes
        return dataclasses.replace(part, odd_points=odd_points)

    @outside_the_call()
    def _first_failure(self, part: Part, grid: torch.Tensor) -> Failure | None:
        return Evaluation(part.varying, grid[points.varying_in(part.box)]).first_failure()

    def _with_sample(self, part: Part, sample: Sample) -> Part | None:
        if sample in part.samples or len(part.samples) >= _MOST_SAMPLES:
            return None
        try:
            return _fitted(part.box, [sample, *part.samples], self._caller.declared)
        except Misfit:
            return None

    def _first_fit(self, box: Box) -> tuple[Part, list[Point]]:
        """To the first samples that are alike, with the points of the others. Raises Misfit."""
        sizes, spread = points.varying_in(box), points.spread_points(box, _MOST_SAMPLES)
        if any(len(points.ordinary(box[size])) < FEWEST_SAMPLES for size in sizes):
            raise Misfit("Its sizes have too many small ranges.", "")
        groups: list[list[Sample]] = []
        for count, point in enumerate(spread, 1):
            with contextlib.suppress(EmptyResult):  # a mask may have chosen nothing
                _add_to_group(self._caller.sample_at(point), groups)
            group, is_last = max(groups, key=len, default=[]), count == len(spread)
            is_enough = is_last or len(group) > FEWEST_SAMPLES + len(sizes)
            if group and is_enough and _tells_sizes_apart(group, sizes):
                part = _fitted(box, group, self._caller.declared)
                if is_last or part.varying.fitter.is_well_sampled:
                    return part, [*set(spread[:count]) - {x.point for x in group}]
        first, last = (self._caller.sample_at(spread[end]) for end in (0, -1))
        raise Misfit(_OTHER_WORK, last.difference(first) or "")


def divide(caller: Caller) -> list[Part]:
    """Raises Misfit or Refusal."""
    parts = _Divider(caller).parts_of(caller.declared.box)
    lines = [[x.line for x in part.varying.counts.values() if x.among != 1] for part in parts]
    for part, own in zip(parts, lines):
        if len(own) < len(most := max(lines, key=len)):
            cause = "A size that depends on the data would be fixed."
            raise caller.refusal(part.samples[-1].point, cause, most[-1])
    return parts
