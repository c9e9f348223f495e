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

    def hiding(has_hooks: Callable[..., bool]) -> Callable[..., bool]:
        def has_other_hooks(*arguments: Any) -> bool:
            is_slow_path_same = id(sys._getframe(1).f_code) in _SAME_WITHOUT_FAST_PATH
            if private.function_modes() != [mode] or (is_slow_path_same and not hides_from_all()):
                return has_hooks(*arguments)
            private.remove_function_mode(mode)
            try:
                return has_hooks(*arguments)
            finally:
                mode.__enter__()

        return has_other_hooks

    patches = Patches()
    for name in ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"):
        patches.replace(torch.overrides, name, hiding(getattr(torch.overrides, name)))
    try:
        yield
    finally:
        patches.undo()


def with_dropped_arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Some of PyTorch's functions do not hand a mode all that they got, as `l1_loss`'s weight."""
    kwargs = kwargs or {}
    if type(function) is not types.FunctionType or function.__module__ == "torch.autograd":
        return kwargs
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    missing = [name for name in names[len(args) :] if name not in kwargs]
    frame = sys._getframe(2).f_back if missing else None  # it called `handle_torch_function`
    if frame is None or frame.f_code is not code:
        return kwargs
    return kwargs | {name: frame.f_locals[name] for name in missing}


class Modes:
    """Left in place they would slow the rest of the call, and keep Dynamo from compiling in it."""

    def __init__(self, dispatch_mode: Any, function_mode: Any, pause: Pause) -> None:
        self._dispatch_mode, self._function_mode, self._pause = dispatch_mode, function_mode, pause
        self._are_on = self._is_withdrawing = False
        self.backward_passes = 0  # that are running. Each puts back the modes that it found

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self._outer_profiler, self._are_on = sys.getprofile(), True
        patches = Patches()
        patches.replace(torch.inference_mode, "__exit__", self._leaving_inference_mode())
        self._dispatch_mode.__enter__()
        self._function_mode.__enter__()
        try:
            with hidden_from_fast_paths(self._function_mode, lambda: self._is_withdrawing):
                yield
        finally:
            self._remove()
            patches.undo()

    def withdraw(self) -> None:
        """At the next point where none of PyTorch's own code counts on them."""
        self._is_withdrawing = True
        if self._are_on and sys.getprofile() is self._outer_profiler:
            restore_profiler(self.remove_if_safe)

    def remove_if_safe(self, frame: types.FrameType, *_: Any) -> None:
        if self._pause.depth or self.backward_passes or not self._are_on:
            return
        is_users = trust.of_code(frame.f_code, frame.f_globals) is trust.Trust.USER
        if not (is_users or private.starts_dynamo(frame.f_code)) or private.is_transformed():
            return
        is_innermost = private.innermost_dispatch_mode() is self._dispatch_mode
        if is_innermost and self._function_mode in private.function_modes():
            self._remove()

    def _remove(self) -> None:
        if sys.getprofile() == self.remove_if_safe:
            restore_profiler(self._outer_profiler)
        if self._are_on:
            self._are_on = False
            private.remove_function_mode(self._function_mode)
            self._dispatch_mode.__exit__(None, None, None)

    def _leaving_inference_mode(self) -> Callable[..., None]:
        leave = torch.inference_mode.__exit__

        def __exit__(*args: Any) -> None:
            leave(*args)
            if not self._are_on:  # PyTorch has put back the dispatch keys of the mode that was on
                with private.DispatchMode():
                    pass

        return __exit__
