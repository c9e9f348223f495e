"""Makes the user's call, and writes its programs and its variables to a file."""

from pathlib import Path
from typing import Any

from tremula.core import archive, locks
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.compile.exporting import optimizers
from tremula.torch.compile.exporting.arguments import Arguments
from tremula.torch.compile.exporting.recorded import LoweredCall, RecordedCall, outside_the_call
from tremula.torch.compile.exporting.sizes.declared import Declared
from tremula.torch.compile.exporting.sizes.writer import write_varying
from tremula.torch.compile.function import CompiledFunction
from tremula.torch.obstacles import Refusal
from tremula.torch.reads.frames import can_see_frames
from tremula.torch.state import call


@outside_the_call()
def _write_fixed(path: Path, lowered: LoweredCall) -> None:
    with archive.writing(path) as writer:
        call.write_call(writer, lowered.program, lowered.inputs, lowered.outputs)
        call.write_tensors(writer, lowered.state())


def export(
    function: Any, path: Path, args: Any, kwargs: dict[str, Any], dynamic_shapes: Any
) -> Any:
    if isinstance(function, CompiledFunction):
        function = vars(function)["__wrapped__"]
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"tremula.export takes a function, a method or a module, not {function!r}.")
    if hasattr(type(function), "compileAndExport"):
        raise Error(
            "tremula.export does not take a PopTorch executor. Give it the plain module, or use "
            "compileAndExport, whose shapes are fixed."
        )
    if private.is_intercepted():
        raise Error("tremula.export cannot run under a mode or a transform of PyTorch's.")
    if not can_see_frames():
        raise Error("tremula.export cannot run at a debugger's prompt, or under this profiler.")
    arguments = Arguments(function, args, kwargs)
    declared = Declared(dynamic_shapes, arguments)
    # The call may change its own copies, so the calls at other sizes start from further ones.
    example = Arguments(function, args, kwargs) if declared.sizes else None
    recorded = RecordedCall(function, arguments)
    try:
        with locks.compiling, optimizers.without_branches():
            result = recorded.call()
            lowered = recorded.lower()
            if example:
                write_varying(path, function, example, declared, recorded.recording, lowered)
            else:
                _write_fixed(path, lowered)
    except Refusal as refusal:
        raise Error(
            f"The call has run, but cannot be exported. {refusal.message}", refusal.location or None
        ) from None
    finally:
        arguments.write_back()
    return result
