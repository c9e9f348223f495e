"""What a stretch's node takes from the forward program, in a call of any sizes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tremula.core.sizes.fitting import Misfit, Series
from tremula.core.sizes.formulas import Size
from tremula.core.sizes.patterns import Pattern
from tremula.torch.compile.autograd.graph import Stretch
from tremula.torch.compile.outputs import Maker, Outputs, form_of
from tremula.torch.tape.entries import Buffer, View

Fit = Callable[[Series], Size | None]


class Sizes(NamedTuple):
    """Of one forward call. Both are empty if its sizes are fixed."""

    symbols: Sequence[int] = ()
    bounds: tuple[int, ...] = ()  # of the program that it ran


class Blank(NamedTuple):
    """Makes a tensor whose values nobody reads. It has the memory of one element."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self, _: list[Any]) -> torch.Tensor:
        return torch.empty_strided(self.shape, (0,) * len(self.shape), dtype=self.dtype)


class Saving:
    """The tensors that one recorded stretch saves. The user's come first."""

    def __init__(self, stretch: Stretch, outputs: Outputs) -> None:
        """Adds the others, and the stretch's results, to the forward program's `outputs`."""
        self.stretch, self.object_count = stretch, outputs.first_place
        self.makers: list[Maker] = [
            outputs.maker(x.view) if x.view else Blank(x.seed.shape, x.seed.dtype)
            for x in stretch.outputs
        ]
        buffers: dict[Buffer, tuple[View, int]] = {}
        for view, holders in stretch.saved:
            if not outputs.is_constant(view.buffer):
                buffers[view.buffer] = view, holders | buffers.get(view.buffer, (view, 0))[1]
        old = [
            (owner.place, owner.view, holders)
            for view, holders in buffers.values()
            if view.buffer.is_old
            for owner in stretch.tape.region_of(view).owners
        ]
        new = [(*outputs.add(x), holders) for x, holders in buffers.values() if not x.buffer.is_old]
        self.old_count = len(old)
        self.places = [place for place, _, _ in old + new]
        self.views = [view for _, view, _ in old + new]
        self.holders = [holders for _, _, holders in old + new]
        self.numbers = [k for k, x in enumerate(self.places) if x in outputs.number_places]
        # A node that saved a view, such as a weight's transpose, does not see a new `.data`.
        whole = {view for view, _ in stretch.saved}
        self.only_viewed = [k for k, (_, view, _) in enumerate(old) if view not in whole]


class Layouts:
    """A stretch's, as formulas that fit its samples. One with fixed sizes has a single sample."""

    def __init__(self, samples: Sequence[Saving], fit: Fit) -> None:
        """Raises Misfit."""
        self.samples, self.saving = samples, samples[-1]
        if any(_outline(x) != _outline(self.saving) for x in samples[:-1]):
            raise Misfit("Its backward pass at one size is not the same as at another.")

        def pattern(part: Callable[[Saving], Any]) -> Pattern[Any]:
            return Pattern(list(map(part, samples)), fit)

        self.makers = pattern(lambda x: x.makers)
        self.old_forms = pattern(
            lambda x: [(view.shape, view.strides, view.dtype) for view in x.views[: x.old_count]]
        )
        self.seeds = pattern(lambda x: [form_of(output.seed) for output in x.stretch.outputs])
        self.empty_gradients = pattern(lambda x: _empty_gradients(x.stretch))
        self._nodes = pattern(
            lambda x: (
                [each.layout for each in x.stretch.inputs],
                x.stretch.links,
                x.stretch.recomputed,
                x.views,
            )
        )

    def for_rebuilding(self, symbols: Sequence[int]) -> tuple[Stretch, list[View]]:
        """The stretch, as far as PyTorch's nodes are made from it, and the saved tensors' views."""
        layouts, links, recomputed, views = self._nodes.at(symbols)
        model = self.saving.stretch
        inputs = tuple(x._replace(layout=layout) for x, layout in zip(model.inputs, layouts))
        return dataclasses.replace(model, inputs=inputs, links=links, recomputed=recomputed), views


def _outline(saving: Saving) -> tuple[Any, ...]:
    """All that is no size."""
    stretch = saving.stretch
    return (
        (saving.places, saving.holders, saving.only_viewed),
        [(x.edge, x.outputs, x.holders, x.gradient is None) for x in stretch.inputs],
        [(x.edge, x.is_read_only, x.is_saved) for x in stretch.outputs],
        [(x.inputs, x.outputs) for x in stretch.links],
        [(id(x.namespace), x.name, x.value) for x in stretch.bindings],
    )


def _empty_gradients(stretch: Stretch) -> list[tuple[int, View]]:
    inputs = enumerate(stretch.inputs)
    return [(k, x.layout) for k, x in inputs if x.gradient and x.gradient.is_empty]
