"""Puts PyTorch's modes around an observed call, and takes them away once it has met an obstacle."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.obstacles import Pause
from tremula.torch.reads import trust
from tremula.torch.reads.frames import restore_profiler
from tremula.torch.reads.patches import Patches

# Their fast paths give what their operators give, which can be lowered.
_SAME_WITHOUT_FAST_PATH = {
    id(layer.forward.__code__)
    for layer in (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
}


@contextlib.contextmanager
def hidden_from_fast_paths(mode: Any, hides_from_all: Callable[[], bool]) -> Iterator[None]:
    """Layers leave their fast path under any function mode, and some then give other results."""
    has_hooks, patches = torch.overrides.has_torch_function, Patches()

    def has_other_hooks(arguments: Any) -> bool:
        is_slow_path_same = id(sys._getframe(1).f_code) in _SAME_WITHOUT_FAST_PATH
        if private.function_modes() != [mode] or (is_slow_path_same and not hides_from_all()):
            return has_hooks(arguments)
        private.remove_function_mode(mode)
        try:
            return has_hooks(arguments)
        finally:
            mode.__enter__()

    patches.replace(torch.overrides, "has_torch_function", has_other_hooks)
    try:
        yield
    finally:
        patches.undo()


class Modes:
    """Left in place they would slow the rest of the call, and keep Dynamo from compiling in it."""

    def __init__(self, dispatch_mode: Any, function_mode: Any, pause: Pause) -> None:
        self._dispatch_mode, self._function_mode, self._pause = dispatch_mode, function_mode, pause
        self._patches = Patches()
        self._are_on = self._is_withdrawing = False
        self.backward_passes = 0  # that are running. Each puts back the modes that it found

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self._outer_profiler, self._are_on = sys.getprofile(), True
        self._dispatch_mode.__enter__()
        self._function_mode.__enter__()
        try:
            with hidden_from_fast_paths(self._function_mode, lambda: self._is_withdrawing):
                yield
        finally:
            self._remove()
            self._patches.undo()
            self._patches = Patches()

    def withdraw(self) -> None:
        """At the next point where none of PyTorch's own code counts on them."""
        self._is_withdrawing = True
        if self._are_on and sys.getprofile() is self._outer_profiler:
            restore_profiler(self._on_event)

    def _on_event(self, frame: types.FrameType, *_: Any) -> None:
        if self._pause.depth or self.backward_passes:
            return
        is_users = trust.of_code(frame.f_code, frame.f_globals) is trust.Trust.USER
        if not (is_users or private.starts_dynamo(frame.f_code)) or private.is_transformed():
            return
        is_innermost = private.innermost_dispatch_mode() is self._dispatch_mode
        if is_innermost and self._function_mode in private.function_modes():
            self._remove()
            if torch.is_inference_mode_enabled():
                self._patches.replace(torch.inference_mode, "__exit__", _leave_inference_mode)

    def _remove(self) -> None:
        if sys.getprofile() == self._on_event:
            restore_profiler(self._outer_profiler)
        if self._are_on:
            self._are_on = False
            private.remove_function_mode(self._function_mode)
            self._dispatch_mode.__exit__(None, None, None)


def _leave_inference_mode(
    mode: Any, *failure: Any, leave: Callable[..., None] = torch.inference_mode.__exit__
) -> None:
    """PyTorch puts back the dispatch keys that it found, which were those of a mode."""
    leave(mode, *failure)
    with private.DispatchMode():
        pass
