"""Integers that follow from the varying sizes: polynomials in those, and in their quotients."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Union

Size = Union[int, "Formula"]


class Quotient(NamedTuple):
    """Rounded down."""

    dividend: Formula
    divisor: int

    def __str__(self) -> str:
        return f"(({self.dividend}) // {self.divisor})"


Factor = int | Quotient  # an int is a symbol's number
Term = tuple[Factor, ...]


def _sum_of(terms: dict[Term, int]) -> Size:
    kept = {term: times for term, times in terms.items() if times}
    return Formula(kept) if any(kept) else kept.get((), 0)


def _terms_of(size: Size) -> dict[Term, int]:
    return size.terms if isinstance(size, Formula) else {(): size}


class Formula:
    """It is never constant: arithmetic gives an int then. Equal polynomials compare equal."""

    def __init__(self, terms: dict[Term, int]) -> None:
        self.terms = terms
        self._key = frozenset(terms.items())

    @staticmethod
    def symbol(number: int) -> Formula:
        return Formula({(number,): 1})

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __add__(self, other: Size) -> Size:
        terms = collections.Counter(self.terms)
        terms.update(_terms_of(other))
        return _sum_of(terms)

    def __mul__(self, other: Size) -> Size:
        terms = collections.Counter[Term]()
        for (a, m), (b, n) in itertools.product(self.terms.items(), _terms_of(other).items()):
            terms[tuple(sorted(a + b, key=str))] += m * n
        return _sum_of(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: int) -> Size:
        """By a positive number. Whole multiples leave the quotient, which makes its form unique."""
        whole = _sum_of({term: times // divisor for term, times in self.terms.items()})
        rest = _sum_of({term: times % divisor for term, times in self.terms.items()})
        if not isinstance(rest, Formula):
            return whole
        return whole + Formula({(Quotient(rest, divisor),): 1})

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def is_rising(self) -> bool:
        """Whether it surely grows with each symbol."""
        return all(times > 0 for term, times in self.terms.items() if term)

    @property
    def quotients(self) -> list[Quotient]:
        outer = [x for term in self.terms for x in term if isinstance(x, Quotient)]
        return [*outer, *(inner for x in outer for inner in x.dividend.quotients)]

    @functools.cached_property
    def symbols(self) -> frozenset[int]:
        factors = (factor for term in self.terms for factor in term)
        return frozenset().union(*({x} if isinstance(x, int) else x[0].symbols for x in factors))

    def at(self, symbols: Sequence[Any]) -> Any:
        """The symbols' values may be of any type that has Python's arithmetic."""
        total = 0
        for term, value in self.terms.items():
            for x in term:
                value *= symbols[x] if isinstance(x, int) else x.dividend.at(symbols) // x.divisor
            total += value
        return total

    def largest(self, bounds: Sequence[int]) -> int:
        """Of its values where each symbol is zero or at its bound."""
        ends = [(0, n) if k in self.symbols else (n,) for k, n in enumerate(bounds)]
        return max(self.at(corner) for corner in itertools.product(*ends))

    def __repr__(self) -> str:
        def text(term: Term, times: int) -> str:
            factors = [f"s{x}" if isinstance(x, int) else str(x) for x in term]
            return "*".join(factors if times == 1 and term else [str(times), *factors])

        return " + ".join(sorted(itertools.starmap(text, self.terms.items())))


def value_at(size: Size, symbols: Sequence[int]) -> int:
    return size.at(symbols) if isinstance(size, Formula) else size


class Power(NamedTuple):
    """A real constant that follows from the sizes, as the factor of a mean does."""

    factor: float
    base: Formula
    exponent: float
