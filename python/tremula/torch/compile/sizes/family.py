"""The calls that are like a few samples in all but their sizes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from tremula.core.sizes.fitting import Fitter, Misfit, Series, all_hold
from tremula.core.sizes.formulas import Size
from tremula.core.sizes.patterns import Pattern
from tremula.core.sizes.varying import VaryingProgram
from tremula.torch.compile.forward import Forward
from tremula.torch.compile.outcome import Outcome
from tremula.torch.compile.prediction import Prediction
from tremula.torch.compile.sizes.backward import VaryingGraph
from tremula.torch.compile.sizes.launch import VaryingCall
from tremula.torch.tape.shape_rules import Rules

Layout = tuple[int, ...]  # a shape, and then the strides
_MOST_REMEMBERED = 1024  # sets of layouts


def _layout(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    """The stride of an axis of one says nothing."""
    return (*shape, *(stride if n > 1 else 0 for n, stride in zip(shape, strides)))


def layouts_in(outcome: Outcome) -> dict[int, Layout]:
    """Of the tensors that the call found, by their nodes in its guard."""
    owners = (x for region in outcome.tape.regions for x in region.owners)
    found = (x for x in owners if x.place < outcome.node_count)
    return {place: _layout(view.shape, view.strides) for place, view, _ in found}


def layout_of(tensor: Any) -> Layout:
    return _layout(tensor.shape, tensor.stride())


class Family:
    """Its symbols are first the extents that a call brings, and then those that it computes."""

    def __init__(self, samples: Sequence[Forward]) -> None:
        """Raises Misfit, or Refusal if a sample cannot be compiled."""
        # Many operators raise for an empty tensor, so a count of zero needs a recording of its own.
        self.samples, self.fitter = samples, Fitter(least_count=1)
        fitter, outcomes = self.fitter, [x.outcome for x in samples]
        layouts = list(map(layouts_in, outcomes))
        self.nodes = [x for x in layouts[-1] if len({each[x] for each in layouts}) > 1]
        rows = [[each[node] for node in self.nodes] for each in layouts]
        self.axes = list(self._add_symbols(rows))  # for each: a place in `nodes`, and in its layout
        self.ranks = [len(layout) // 2 for layout in rows[-1]]
        self._layouts = Pattern(rows, fitter.fit)

        rules = Rules([x.shapings for x in outcomes], fitter)
        rules.apply_known()
        lowered = [x.lowered for x in samples]
        program = VaryingProgram([x.ir for x in lowered], fitter, rules.apply_known)
        rules.apply_all()
        outputs = [x.outputs.views for x in samples]
        self.call = VaryingCall(program, lowered, outputs, outcomes[-1].generators)
        self.call.keep_padding(samples[-1].outputs.unseen)
        self.makers = Pattern([x.makers for x in samples], fitter.fit)
        answers = [[call.answer for call in x.prediction.calls] for x in outcomes]
        self._answers = Pattern(answers, self._if_brought)
        if any(map(fitter.is_computed, (x for shape in program.inputs for x in shape))):
            raise Misfit("The size of one of its arguments follows no simple formula.")
        has_history = any(x.backward for x in outcomes)
        self.backward = VaryingGraph(samples, self.call) if has_history else None
        fitter.hold_to_samples()
        self._symbols_for = functools.lru_cache(_MOST_REMEMBERED)(self._read_symbols)

    def _add_symbols(self, rows: list[list[Layout]]) -> Iterator[tuple[int, int]]:
        """Small ones come first, since the others may be their multiples."""
        series: dict[tuple[int, int], Series] = {
            (place, axis): tuple(row[place][axis] for row in rows)
            for place, layout in enumerate(rows[-1])
            for axis in range(len(layout))
        }

        def is_stride(at: tuple[int, int]) -> bool:
            return at[1] >= len(rows[-1][at[0]]) // 2

        for at in sorted(series, key=lambda at: (is_stride(at), sum(series[at]))):
            if self.fitter.find(series[at]) is None:
                self.fitter.add_symbol(series[at], is_computed=False)
                yield at
            if not is_stride(at) and len(set(series[at])) > 1:
                self.fitter.require(2, self.fitter.fit_extent(series[at]))

    def _if_brought(self, series: Series) -> Size | None:
        size = self.fitter.find(series)
        return None if size is None or self.fitter.is_computed(size) else size

    @functools.cached_property
    def _conditions(self) -> list[Any]:
        return [x for x in self.fitter.conditions if not self.fitter.is_computed(x)]

    def symbols_in(self, objects: list[Any]) -> tuple[int, ...] | None:
        """Those that a call brings, or None if it is not of the family."""
        tensors = map(objects.__getitem__, self.nodes)
        return self._symbols_for(tuple([(x.shape, x.stride()) for x in tensors]))

    def _read_symbols(self, forms: Sequence[Any]) -> tuple[int, ...] | None:
        layouts = [_layout(*form) for form in forms]
        symbols = tuple([layouts[place][axis] for place, axis in self.axes])
        is_member = self._layouts.at(symbols) == layouts and all_hold(self._conditions, symbols)
        return symbols if is_member else None

    def prediction(self, symbols: Sequence[int]) -> Prediction:
        """For a plain call with these sizes."""
        recorded = self.samples[-1].outcome.prediction
        answers = zip(recorded.calls, self._answers.at(symbols))
        calls = tuple(call._replace(answer=answer) for call, answer in answers)
        return dataclasses.replace(recorded, calls=calls)
