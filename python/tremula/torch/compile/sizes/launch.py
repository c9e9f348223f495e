"""Runs a varying program on the user's tensors, at whichever bounds it has been compiled for."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.function import Function
from tremula.core.sizes.fitting import Misfit
from tremula.core.sizes.formulas import value_at
from tremula.core.sizes.padding import PaddedProgram
from tremula.core.sizes.patterns import Pattern
from tremula.core.sizes.varying import Shape, VaryingProgram, has_formulas
from tremula.torch import private, threads
from tremula.torch.compile.autograd.graph import dense_layout
from tremula.torch.compile.outputs import form_of
from tremula.torch.compile.program import Program, program_for
from tremula.torch.compile.sizes.hosts import SizedHost, host_for
from tremula.torch.compile.spare_grads import Allocator, new_outputs
from tremula.torch.tape.cache import Lowered
from tremula.torch.tape.entries import Region, View


def _places(regions: Sequence[Region]) -> list[list[tuple[int, int]]]:
    return [[(place, view.start) for place, view, _ in region.owners] for region in regions]


class VaryingCall:
    """All that its launches share. The fitter has its last conditions once this is made."""

    def __init__(
        self,
        program: VaryingProgram,
        samples: Sequence[Lowered],
        outputs: Sequence[Sequence[View]],
        generators: Sequence[torch.Generator],
    ) -> None:
        """`samples` and `outputs` have an item for each of the program's samples."""
        self.program, self.lowered = program, samples[-1]
        fitter = program.fitter
        places = [_places([*x.inputs, *x.variables]) for x in samples]
        if any(x != places[-1] for x in places):
            raise Misfit("Its tensors overlap in ways that depend on their sizes.")
        functions = zip(*(x.host_functions for x in samples))
        self.host = [host_for(row, fitter, generators) for row in functions]
        pattern_of = functools.cache(lambda row: Pattern(row, fitter.fit))  # layers share theirs
        self.outputs = [pattern_of(tuple(map(form_of, row))) for row in zip(*outputs)]
        # Those that pass from one program to another with their padding, and their shapes then.
        self.kept_inputs: dict[int, Shape] = {}
        self.kept_outputs: dict[int, Shape] = {}

    def keep_padding(self, outputs: Sequence[int]) -> None:
        shapes = {k: self.program.results[k].shape for k in outputs}
        self.kept_outputs = {
            k: self.program.unmerged(shape) for k, shape in shapes.items() if has_formulas(shape)
        }


class PaddedLaunch:
    """As a `Launch`, for sizes up to its bounds. Each call must first `set_sizes`."""

    def __init__(
        self,
        function: Function[Program],
        call: VaryingCall,
        bounds: Sequence[int],
        given: Sequence[View],
        first_free: int,
    ) -> None:
        """The `given` views are the last sample's. Raises Misfit."""
        varying, lowered, host = call.program, call.lowered, call.host
        sized_hosts = {k for k, x in enumerate(host) if isinstance(x, SizedHost)}
        padded = PaddedProgram(varying, bounds, sized_hosts, call.kept_inputs, call.kept_outputs)
        self.program = program_for(function, padded.program, host)
        self.conditions, self._patterns = padded.conditions, call.outputs
        self._call_host = (lambda n, *addresses: host[n](*addresses)) if host else None
        self._given_symbols = torch.zeros(padded.program.inputs[-1].shape, dtype=torch.int64)
        self._all_symbols = torch.zeros(padded.program.outputs[-1].shape, dtype=torch.int64)
        self._given_array = self._given_symbols.numpy()
        self._computes_symbols = bool(varying.counts)
        self.symbols: Sequence[int] = ()  # all of them, after a call

        def tensor(place: int, view: View) -> tuple[list[tuple[int, int]], int, bool]:
            return [(place, 0)], view.as_real.dtype.itemsize, False

        def region(x: Region) -> tuple[list[tuple[int, int]], int, bool]:
            return _places([x])[0], x.dtype.itemsize, x in lowered.written

        used = [*map(region, lowered.inputs), *(tensor(*x) for x in enumerate(given, first_free))]
        used += map(region, lowered.variables)
        regions, self._bytes = [], []
        shapes = varying.inputs + varying.variables
        for k in call.kept_inputs:
            shapes[k] = tuple(padded.program.inputs[k].shape)
        for (places, size, is_written), shape in zip(used, shapes):
            nbytes = padded.capacity(shape) * size
            regions.append(_engine.Region(places, nbytes, is_written, has_formulas(shape)))
            if has_formulas(shape):
                self._bytes.append(math.prod(shape) * size)

        self._first_output = first_free + len(given)
        self._outputs: list[tuple[Any, Any, torch.dtype]] = []  # as for `empty_strided`
        self._varying_outputs = []
        for place, (pattern, result) in enumerate(zip(call.outputs, varying.results)):
            view = pattern.model
            nbytes = padded.capacity(result.shape) * view.as_real.dtype.itemsize
            if place in call.kept_outputs:
                view = dense_layout(tuple(padded.program.outputs[place].shape), view.as_real.dtype)
                nbytes = view.span
            elif pattern.varies:
                self._varying_outputs.append((self._first_output + place, pattern))
                view = View(view.buffer, (nbytes // view.dtype.itemsize,), (1,), 0, view.dtype)
            self._outputs.append((view.shape, view.strides, view.dtype))
            regions.append(_engine.Region([(self._first_output + place, 0)], nbytes, True))
        last = self._first_output + len(self._outputs)
        symbols = _engine.Region([(last, 0)], self._given_symbols.nbytes, False)
        regions.insert(len(varying.inputs), symbols)
        regions.append(_engine.Region([(last + 1, 0)], self._all_symbols.nbytes, True))
        self.launcher = _engine.Launcher(
            self.program.executable, private.tensor_reader, regions, threads.OPEN_MP
        )

    def set_sizes(self, symbols: Sequence[int]) -> None:
        """Those that the call brings."""
        self.symbols = self._given_array[: len(symbols)] = symbols
        self.launcher.set_sizes([value_at(size, symbols) for size in self._bytes])

    def __call__(
        self,
        objects: list[Any],
        found: _engine.FoundTensors | None = None,
        allocate: Allocator = new_outputs,
    ) -> bool:
        objects += allocate(self._outputs)
        given = [*objects, self._given_symbols, self._all_symbols]
        runs = self.launcher.finished_runs
        try:
            return self.program.run(self.launcher, given, self._call_host, found)
        finally:  # Ctrl-C may come just after the run
            if self.launcher.finished_runs > runs:
                self._cut_outputs(objects)

    def _cut_outputs(self, objects: list[Any]) -> None:
        """A copy, since a view would keep the padding alive, and save it with the tensor."""
        if self._computes_symbols:
            self.symbols = self._all_symbols.tolist()
        views: dict[Pattern[View], View] = {}
        for place, pattern in self._varying_outputs:
            view = views.get(pattern) or views.setdefault(pattern, pattern.at(self.symbols))
            objects[place] = objects[place].as_strided(view.shape, view.strides).clone()
