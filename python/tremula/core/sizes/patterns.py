"""Plain data with formulas in it, from which the data for any sizes is made."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from tremula.core.sizes.fitting import Misfit, Series
from tremula.core.sizes.formulas import Formula, Size

T = TypeVar("T")
_Maker = Callable[[Sequence[int]], Any]


def _parts_of(value: Any) -> tuple[Callable[[list[Any]], Any], list[Any]] | None:
    """A container's items, and what makes another like it from such a list."""
    kind = type(value)
    if isinstance(value, tuple | list):
        return getattr(kind, "_make", kind), list(value)
    if isinstance(value, dict):
        return dict, list(value.items())
    if dataclasses.is_dataclass(kind):
        fields = [getattr(value, field.name) for field in dataclasses.fields(kind)]
        return lambda items: kind(*items), fields
    return None


def _maker(samples: Sequence[Any], fit: Callable[[Series], Size | None]) -> _Maker | None:
    """None if the samples are all the same."""
    last = samples[-1]
    if all(x is last for x in samples):
        return None
    if all(type(x) is int for x in samples):
        size = fit(tuple(samples))
        if isinstance(size, Formula):
            return size.at
        return None if size == last else lambda _: size
    parts = [_parts_of(x) for x in samples if type(x) is type(last)]
    if len(parts) == len(samples) and parts[-1] is None and all(x == last for x in samples):
        return None
    columns = [x[1] for x in parts if x]
    if len(columns) < len(samples) or len({len(x) for x in columns}) > 1 or not parts[-1]:
        raise Misfit("Its calls differ in more than their sizes.")
    make, items = parts[-1]
    makers = [(k, f) for k, row in enumerate(zip(*columns)) if (f := _maker(row, fit))]

    def made(symbols: Sequence[int]) -> Any:
        new = list(items)
        for place, maker in makers:
            new[place] = maker(symbols)
        return make(new)

    return made if makers else None


class Pattern(Generic[T]):
    """Of nested tuples, lists, dicts and dataclasses, which may differ only in their integers."""

    def __init__(self, samples: Sequence[T], fit: Callable[[Series], Size | None]) -> None:
        """Raises Misfit."""
        self.model, self._maker = samples[-1], _maker(samples, fit)

    @property
    def varies(self) -> bool:
        return self._maker is not None

    def at(self, symbols: Sequence[int]) -> T:
        return self._maker(symbols) if self._maker else self.model
