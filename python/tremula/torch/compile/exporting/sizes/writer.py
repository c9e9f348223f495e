"""Writes an export that holds for all of its declared sizes, or refuses to."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tremula.core import archive
from tremula.core.sizes.fitting import Misfit
from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.compile.exporting.recorded import LoweredCall, outside_the_call
from tremula.torch.compile.exporting.sizes import points
from tremula.torch.compile.exporting.sizes.comparison import Comparison
from tremula.torch.compile.exporting.sizes.declared import Axis, Declared, Point
from tremula.torch.compile.exporting.sizes.parts import Part, divide
from tremula.torch.compile.exporting.sizes.programs import BoxProgram, programs_of
from tremula.torch.compile.exporting.sizes.samples import Caller
from tremula.torch.compile.exporting.sizes.saved import SavedState
from tremula.torch.compile.recording import Recording
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.state import call

_FIX_IT = "Write that without depending on the size, or pad that axis and leave it fixed."


def _require_one_interface(caller: Caller, parts: Sequence[Part]) -> None:
    for part in parts:
        sample = part.samples[-1]
        kinds = zip(caller.real.outputs, caller.real.program.outputs, sample.program.outputs)
        for name, real, own in kinds:
            if (real.dtype, len(real.shape)) != (own.dtype, len(own.shape)):
                cause = f"'{name}' has another type or number of axes than in the example."
                way_out = "Give squeeze() its axis, or give dynamic_shapes a min of 2."
                raise caller.refusal(sample.point, cause, "", way_out)


def _description(declared: Declared, programs: Sequence[BoxProgram]) -> dict[str, Any]:
    def each_axis(extreme: Callable[..., int], shapes: Sequence[Sequence[int]]) -> list[int]:
        return [extreme(extents) for extents in zip(*shapes)]

    least = zip(*(x.least_outputs for x in programs))
    largest = zip(*(x.largest_outputs for x in programs))
    return {
        "sizes": [{"name": name, "min": x[0], "max": x[-1]} for name, x in declared.sizes.items()],
        "inputs": [
            [x._asdict() if isinstance(x, Axis) else x for x in shape]
            for shape in declared.shapes()
        ],
        "outputs": [
            {"min": each_axis(min, low), "max": each_axis(max, high)}
            for low, high in zip(least, largest)
        ],
        "programs": [
            {"min": [x[0] for x in each.box], "max": [x[-1] for x in each.box]} for each in programs
        ],
    }


def _points_to_compare(
    declared: Declared, parts: Sequence[Part], programs: Sequence[BoxProgram]
) -> list[Point]:
    found = [declared.example, *(tuple(x[-1] for x in each.box) for each in programs)]
    for part in parts:
        second = tuple(x[:2][-1] for x in part.box)  # where `x[1:]` has an axis of one
        found += [*points.corners(part.box), second, *part.odd_points]
    return sorted(set(found))


def write_varying(
    path: Path,
    function: Callable[..., Any],
    example: Arguments,
    declared: Declared,
    recording: Recording,
    real: LoweredCall,
) -> None:
    """`recording` and `real` are of the user's own call. Raises Refusal."""
    caller = Caller(function, example, declared, real, SavedState(recording, real.objects))
    try:
        parts = divide(caller)
        _require_one_interface(caller, parts)
        with outside_the_call():
            programs = [program for part in parts for program in programs_of(part)]
    except Misfit as misfit:
        raise Refusal(Kind.SIZE, misfit.message, _FIX_IT, misfit.location) from None

    def try_out(written: Path) -> None:
        comparison = Comparison(caller, [part.samples[-1] for part in parts], written)
        comparison.require_agreement(_points_to_compare(declared, parts, programs))

    with archive.writing(path, try_out=try_out) as writer, outside_the_call():
        texts, description = [x.program for x in programs], _description(declared, programs)
        call.write_varying_call(writer, texts, real.inputs, real.outputs, description)
        call.write_tensors(writer, real.state())
