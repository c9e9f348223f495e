"""Lets code ask where it was called from, as it does to give a warning a line."""

import types

from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import trust
from tremula.torch.reads.bytecode import constant_arguments

# With any other attribute, a frame tells only of code that is guarded.
_SHOW_STATE = frozenset(("f_back", "f_locals", "f_globals", "f_builtins", "f_trace"))


def is_plain_request(code: types.CodeType, name: str) -> bool:
    """Whether the code does nothing with `sys._getframe` but call it with constant depths."""
    depths = constant_arguments(code, name) if name == "_getframe" else []
    return bool(depths) and all(type(depth) is int for depth in depths)


class Callers:
    def __init__(self) -> None:
        self._line: str | None = None  # of the first request

    def allow(self, frame: types.FrameType) -> bool:
        """Whether its request for a frame gives one that belongs to the call."""
        if not is_plain_request(frame.f_code, "_getframe"):
            return False
        caller: types.FrameType | None = frame
        for _ in range(max(constant_arguments(frame.f_code, "_getframe"))):
            caller = caller and caller.f_back
            if not caller or trust.of_code(caller.f_code, caller.f_globals) is trust.Trust.OWN:
                return False
        self._line = self._line or f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return True

    def finish(self, names: set[str]) -> None:
        """`names` are those in the code that has run."""
        if self._line and not _SHOW_STATE.isdisjoint(names):
            raise Refusal(Kind.CODE, "It looks into the frames of its callers.", line=self._line)
