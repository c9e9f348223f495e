"""Chooses values of the sizes: to record at, to evaluate conditions at, and to compare at."""

import itertools
import math
import random
from collections.abc import Iterator

import torch

from tremula.torch.compile.exporting.sizes.declared import Box, Point

_STRATA = 5
_CANDIDATES = 16
_DIVISORS = range(2, 9)
_MOST_EVALUATED = 1 << 18


def varying_in(box: Box) -> list[int]:
    return [size for size, values in enumerate(box) if len(values) > 1]


def ordinary(values: range) -> range:
    """PyTorch treats an axis of one specially, so a sample there is not like the others."""
    return range(max(values.start, 2), values.stop) if len(values) > 1 else values


def _spread_over(values: range, generator: random.Random) -> Iterator[int]:
    """From each part of the range in turn, with remainders that differ where they can."""
    taken: list[int] = []

    def likeness(value: int) -> tuple[bool, int]:
        return value in taken, sum((value - x) % n == 0 for x in taken for n in _DIVISORS)

    while True:
        for stratum in generator.sample(range(_STRATA), _STRATA):
            places = ((stratum + generator.random()) / _STRATA for _ in range(_CANDIDATES))
            taken.append(min((values[int(x * len(values))] for x in places), key=likeness))
            yield taken[-1]


def spread_points(box: Box, count: int) -> list[Point]:
    """At most `count`. They are the same in each run."""
    generator = random.Random(0)
    points = zip(*(_spread_over(ordinary(values), generator) for values in box))
    return list(dict.fromkeys(itertools.islice(points, count)))


def corners(box: Box) -> list[Point]:
    """The lowest, the highest, and those next to them."""
    low, high = tuple(x[0] for x in box), tuple(x[-1] for x in box)
    pairs = itertools.product([(low, high), (high, low)], range(len(box)))
    return [low, high, *((*a[:k], b[k], *a[k + 1 :]) for (a, b), k in pairs)]


def all_points(box: Box) -> torch.Tensor:
    """A row for each size. Of a large box it has lines along each size, through its edges too."""
    if math.prod(map(len, box)) <= _MOST_EVALUATED:
        axes = [torch.arange(x.start, x.stop) for x in box]
        return torch.stack([x.flatten() for x in torch.meshgrid(*axes, indexing="ij")])
    generator, lines = torch.Generator().manual_seed(0), []
    for size, values in enumerate(box):
        line = torch.arange(values.start, values.stop, -(-len(values) // _MOST_EVALUATED))
        low, high = (torch.tensor(ends)[:, None].repeat(1, len(line)) for ends in corners(box)[:2])
        inside = [torch.randint(x.start, x.stop, line.shape, generator=generator) for x in box]
        for others in (low, high, torch.stack(inside)):
            others[size] = line
            lines.append(others)
    return torch.cat([*lines, torch.tensor(corners(box)).T], 1)
