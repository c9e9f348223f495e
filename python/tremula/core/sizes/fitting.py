"""Finds the formula behind each integer that differs between a few samples of one computation.

An integer is known by its *series*, which has its value in each sample. Equal series get the same
formula. Wherever that rests on a coincidence, a condition says so, and a call that fails it is a
further sample.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tremula.core.sizes.formulas import Formula, Power, Size
from tremula.errors import Error

Series = tuple[int, ...]

FEWEST_SAMPLES = 3  # two points fit any straight line, and the third tests it
_LARGEST_DIVISOR = 64
_SMALL = 12
_EXPONENTS = -1, 1, -0.5, 0.5, -2


class Misfit(Error):
    """The samples differ in a way that no formula describes."""

    def __init__(self, message: str, location: str | None = "") -> None:
        super().__init__(message, location)


class Symbol(NamedTuple):
    series: Series
    is_computed: bool  # by the program, so that a call does not know it beforehand


def _line_through(series: Series, base: Series) -> tuple[int, int] | None:
    """Integers a and b for which `series = a * base + b`."""
    far = next(k for k, x in enumerate(base) if x != base[0])
    slope = (series[far] - series[0]) // (base[far] - base[0])
    rest = series[0] - slope * base[0]
    return (slope, rest) if all(y == slope * x + rest for x, y in zip(base, series)) else None


class Fitter:
    def __init__(self, least_extent: int = 2, least_count: int = 0) -> None:
        self.least_count = least_count  # of an axis that follows from the data
        self.least_extent = least_extent  # of an axis that follows from what a call brings
        self.symbols: list[Symbol] = []
        self.extents: dict[Series, Formula] = {}  # the formulas that others are built from
        self._known: dict[Series, Formula] = {}
        self._least: dict[Formula, int] = {}  # that each may be; none has a constant term

    def copy(self) -> "Fitter":
        """For a later program of the same call, which is given all symbols."""
        other = Fitter(self.least_extent, self.least_count)
        other.symbols = [x._replace(is_computed=False) for x in self.symbols]
        other.extents, other._known = dict(self.extents), dict(self._known)
        return other

    def series_of(self, formula: Formula) -> Series:
        return tuple(formula.at(sample) for sample in zip(*(x.series for x in self.symbols)))

    def is_computed(self, size: Size) -> bool:
        return isinstance(size, Formula) and any(self.symbols[k].is_computed for k in size.symbols)

    @property
    def is_well_sampled(self) -> bool:
        return all(len(set(x.series)) >= FEWEST_SAMPLES for x in self.symbols)

    @property
    def may_be_coincidence(self) -> bool:
        """Whether a further sample would help. Small numbers fit many formulas by chance."""
        is_few = any(len(set(series)) < FEWEST_SAMPLES for series in self._known)
        is_small = any(max(map(abs, series)) < _SMALL for series in self._known)
        return is_few or (is_small and len(self.symbols[0].series) <= FEWEST_SAMPLES)

    # Conditions.

    def hold_to_samples(self) -> None:
        """Rules out sizes at which a formula that fits the samples has not been put to any test."""
        for series, formula in list(self._known.items()):
            self._hold_if_few(formula, series)
            for dividend, divisor in formula.quotients:
                # With one remainder, a quotient looks like any line through the samples.
                remainder = dividend - dividend // divisor * divisor
                if len(seen := {x % divisor for x in self.series_of(dividend)}) == 1:
                    self.require_equal(remainder, seen.pop())

    def _hold_if_few(self, formula: Formula, series: Series) -> None:
        if len(set(series)) < FEWEST_SAMPLES:
            self.require_equal(math.prod(formula - x for x in set(series)), 0)

    @property
    def conditions(self) -> list[Formula]:
        """None of them may be negative."""
        gaps = (x - least for x, least in self._least.items())
        return [gap for gap in gaps if isinstance(gap, Formula)]

    def holds(self, low: Size, high: Size) -> bool | None:
        """Whether `low <= high`, or None if the samples disagree."""
        gap = high - low
        answers = {x >= 0 for x in (self.series_of(gap) if isinstance(gap, Formula) else [gap])}
        return answers.pop() if len(answers) == 1 else None

    def require(self, low: Size, high: Size) -> None:
        """That `low <= high`."""
        if not self.holds(low, high):
            raise Misfit("Its sizes follow no simple formula.")
        if isinstance(gap := high - low, Formula):
            varying = Formula({term: times for term, times in gap.terms.items() if term})
            self._least[varying] = max(-gap.constant, self._least.get(varying, -gap.constant))

    def require_equal(self, a: Size, b: Size) -> None:
        if a != b:
            self.require(a, b)
            self.require(b, a)

    # Formulas.

    def add_symbol(self, series: Series, is_computed: bool) -> Formula:
        symbol = Formula.symbol(len(self.symbols))
        self.symbols.append(Symbol(series, is_computed))
        self._known[series] = self.extents[series] = symbol
        self._hold_if_few(symbol, series)
        return symbol

    def state(self, series: Sequence[int], size: Size) -> None:
        """A rule says that this is the formula of an extent."""
        series = tuple(series)
        if len(set(series)) > 1 and isinstance(size, Formula) and self.series_of(size) == series:
            self.extents[series] = self._known.setdefault(series, size)
        self.require_equal(self.fit(series), size)

    def find(self, series: Sequence[int]) -> Size | None:
        """The simplest sum or product that gives it."""
        series = tuple(series)
        if len(set(series)) == 1:
            return series[0]
        if series not in self._known:
            found = next(self._candidates(series), None)
            if not isinstance(found, Formula):
                return None
            self._known[series] = found
        return self._known[series]

    def fit(self, series: Sequence[int], is_checked: bool = False) -> Size:
        """It may also be a quotient. Unless the caller has it checked, that brings conditions."""
        size = self.find(series)
        if size is None:
            size = self._known[tuple(series)] = self._quotient(tuple(series), is_checked)
        return size

    def fit_extent(self, series: Sequence[int]) -> Size:
        size = self.fit(series)
        if isinstance(size, Formula):
            self.extents[tuple(series)] = size
        return size

    def _candidates(self, series: Series) -> Iterator[Size]:
        extents = list(self.extents.items())
        lines = [(x, line) for base, x in extents if (line := _line_through(series, base))]
        yield from (x * slope for x, (slope, rest) in lines if rest == 0)
        yield from (x * slope + rest for x, (slope, rest) in lines if abs(slope) == 1)
        yield from self._products(series)
        for (p, x), (q, y) in itertools.permutations(extents, 2):
            for sign in (1, -1):
                if len(rest := {n - a - sign * b for n, a, b in zip(series, p, q)}) == 1:
                    yield x + y * sign + rest.pop()
        yield from (x * slope + rest for x, (slope, rest) in lines)

    def _products(self, series: Series) -> Iterator[Size]:
        for base, x in list(self.extents.items()):
            if min(base) > 1 and not any(n % a for n, a in zip(series, base)):
                other = self.find([n // a for n, a in zip(series, base)])
                if other is not None:
                    yield x * other

    def _quotient(self, series: Series, is_checked: bool) -> Formula:
        """Rounded either way, or else with a margin of up to two, as the taps of a pool have."""
        for margin, divisor, (base, x) in itertools.product(
            (0, 2), range(2, _LARGEST_DIVISOR + 1), self.extents.items()
        ):
            # `(x + shift) // divisor` fits for each shift in this range.
            least = max(n * divisor - a for n, a in zip(series, base))
            most = min(n * divisor - a for n, a in zip(series, base)) + divisor - 1
            if least <= most and least < (1 + margin) * divisor and most >= 0:
                shift = next(
                    (s for s in (margin * divisor, divisor - 1) if least <= s <= most), least
                )
                if not is_checked:
                    self.require_equal((x + least) // divisor, (x + most) // divisor)
                quotient = (x + shift) // divisor
                assert isinstance(quotient, Formula)
                return quotient
        raise Misfit("One of its sizes follows no simple formula.")

    def fit_real(self, series: Sequence[float], tolerance: float) -> Size | Power:
        """`tolerance` is the relative error of its type."""
        if not all(math.isfinite(x) for x in series):
            raise Misfit("One of its constants follows no simple formula.")
        whole = [int(x) for x in series]
        is_whole = whole == list(series) and max(map(abs, whole)) * tolerance < 1
        if is_whole and (size := self.find(whole)) is not None:
            return size
        for exponent, base in itertools.product(_EXPONENTS, self._bases(series)):
            values = self.series_of(base)
            if min(values) > 0:
                factors = [x / n**exponent for x, n in zip(series, values)]
                if all(math.isclose(x, factors[-1], rel_tol=2 * tolerance) for x in factors):
                    if exponent < 0:  # where it would divide by zero, PyTorch may do otherwise
                        self.require(1, base)
                    return Power(factors[-1], base, exponent)
        raise Misfit("One of its constants follows no simple formula.")

    def _bases(self, series: Sequence[float]) -> list[Formula]:
        """Counts of elements. One may be less by one, as in a variance."""
        extents = list(self.extents.values())
        pairs = itertools.combinations_with_replacement(extents, 2)
        bases: list[Size | None] = [*extents, *(x * y for x, y in pairs), *(x - 1 for x in extents)]
        if all(series):
            bases += [self.find([round(abs(c / x)) for x in series]) for c in (1, 2)]
        return [x for x in bases if isinstance(x, Formula)]


def all_hold(conditions: Sequence[Formula], symbols: Sequence[int]) -> bool:
    return all(x.at(symbols) >= 0 for x in conditions)
