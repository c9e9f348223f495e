"""Compares a written export with plain calls, at sizes that it was not fitted to."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from tremula.errors import Error
from tremula.torch.capture import control
from tremula.torch.capture.active import active
from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.compile.exporting.recorded import outside_the_call, results_in
from tremula.torch.compile.exporting.sizes.declared import Point
from tremula.torch.compile.exporting.sizes.samples import NARROW_IT, Caller, Sample
from tremula.torch.dtypes import as_real
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.state.loaded import Export
from tremula.torch.tape.entries import Operation, made_by

# Of an output's largest value. They look for faults, not for rounding.
_TOLERANCE, _TOLERANCE_OF_HALVES = 1e-2, 1e-1
_NOISE = 1e-2  # an output that is smaller than this may be all rounding


def _tolerance(samples: Sequence[Sample]) -> float | None:
    """None if values say nothing, since the export draws other random numbers than PyTorch."""
    entries = [entry for sample in samples for entry in sample.tape.entries]
    if any(isinstance(x, Operation) and x.generator is not None for x in entries):
        return None
    dtypes = {view.dtype for entry in entries for view in made_by(entry)}
    return _TOLERANCE_OF_HALVES if dtypes & {torch.float16, torch.bfloat16} else _TOLERANCE


def _are_close(got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    """Integers are not compared, since rounding may decide a tie."""
    is_finite = wanted.isfinite()
    if not (wanted.is_floating_point() and is_finite.any()):
        return True
    got, wanted = got[is_finite].double(), wanted[is_finite].double()
    return bool((got - wanted).abs().max() <= tolerance * wanted.abs().max().clamp(min=_NOISE))


def _copy_of(result: Any) -> torch.Tensor:
    """It may be a view of the state, which is about to be restored."""
    return as_real(torch.as_tensor(result, device="cpu").detach()).clone()


def _plain_call(function: Any, arguments: Arguments) -> Any:
    """The compiled functions that it calls run in PyTorch, and do not count the call."""
    active.recorded_scan = control.plain_scan
    try:
        return function(*arguments.args, **arguments.kwargs)
    finally:
        active.recorded_scan = None


class Comparison:
    def __init__(self, caller: Caller, samples: Sequence[Sample], path: Path) -> None:
        """`samples` has one of each part."""
        self._caller, self._samples, self._tolerance = caller, samples, _tolerance(samples)
        self._loaded = Export(path)

    def require_agreement(self, points: Iterable[Point]) -> None:
        """Raises Refusal."""
        for point in points:
            refusals = []
            for arguments in self._caller.examples_at(point):
                try:
                    got, wanted = self._results(point, arguments)
                except Refusal as refusal:  # other data may do
                    refusals.append(refusal)
                    continue
                self._compare(point, got, wanted)
                break
            else:
                raise refusals[0]

    def _results(self, point: Point, arguments: Arguments) -> tuple[Any, list[torch.Tensor]]:
        with self._caller.calling(point):
            result = _plain_call(self._caller.function, arguments)
            wanted = [_copy_of(x) for _, x in results_in(result)]
            for sample in self._samples:
                if sample.guard.match((sample.arguments.args, sample.arguments.kwargs)) is None:
                    cause = (
                        f"It changes {sample.guard.failed_source} in Python, which a file cannot."
                    )
                    raise Refusal(Kind.EFFECT, cause, NARROW_IT, "")
        with outside_the_call():
            self._loaded.load_state_dict(dict(self._caller.real.state()))
            try:
                return self._loaded(*(x for _, x in arguments.inputs)), wanted
            except Error as error:
                cause = f"The export fails ({error.message.rstrip('.')})."
                raise self._caller.refusal(point, cause, error.location) from None

    @outside_the_call()
    def _compare(
        self, point: Point, got: dict[str, torch.Tensor], wanted: list[torch.Tensor]
    ) -> None:
        if len(got) != len(wanted):
            raise self._caller.refusal(point, "Its result has other parts than the example's.", "")
        for (name, ours), theirs in zip(got.items(), wanted):
            if ours.shape != theirs.shape:
                cause = f"'{name}' has shape {list(theirs.shape)}, not {list(ours.shape)}."
                raise self._caller.refusal(point, cause, "")
            if self._tolerance and not _are_close(ours, theirs, self._tolerance):
                raise self._caller.refusal(
                    point, f"The export gives other values for '{name}'.", ""
                )
