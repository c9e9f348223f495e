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

_WRITTEN_IN_C = types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType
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


def intended_call(function: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The function that was called and its keywords, for a function mode's handler.

    PyTorch looks the function up by name, which gives a user's replacement a second time, and some
    functions leave an argument out, as `l1_loss` does its weight.
    """
    kwargs = kwargs or {}
    if type(function) in _WRITTEN_IN_C:
        return function, kwargs
    dispatcher = sys._getframe(2)
    frame = dispatcher.f_back if dispatcher.f_globals is vars(torch.overrides) else None
    if trust.has_users_code(function):
        if frame is None:
            name = next((name for name, x in vars(torch.Tensor).items() if x is function), "")
            return getattr(torch.Tensor.__base__, name, function), kwargs
        is_pytorchs = trust.of_code(frame.f_code, frame.f_globals) is trust.Trust.LIBRARY
        if is_pytorchs and not frame.f_code.co_freevars:
            function = types.FunctionType(frame.f_code, frame.f_globals)
    if frame is None or getattr(function, "__code__", None) is not frame.f_code:
        return function, kwargs
    code = frame.f_code
    names = code.co_varnames[
        min(len(args), code.co_argcount) : code.co_argcount + code.co_kwonlyargcount
    ]
    is_complete = function.__module__ == "torch.autograd"  # but for a deprecated alias
    missing = [] if is_complete else [name for name in names if name not in kwargs]
    return function, kwargs | {name: frame.f_locals[name] for name in missing}


class Modes:
    """Left in place they would slow the rest of the call, and keep Dynamo from compiling in it."""

    def __init__(self, dispatch_mode: Any, function_mode: Any, pause: Pause) -> None:
        self._dispatch_mode, self._function_mode, self._pause = dispatch_mode, function_mode, pause
        self._are_on = self._is_withdrawing = False
        self._patches = contextlib.ExitStack()
        self.backward_passes = 0  # that are running. Each puts back the modes that it found

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self._outer_profiler, self._are_on = sys.getprofile(), True
        patches = Patches()
        patches.replace(torch.inference_mode, "__exit__", self._leaving_inference_mode())
        self._patches.callback(patches.undo)
        self._dispatch_mode.__enter__()
        self._function_mode.__enter__()
        try:
            hidden = hidden_from_fast_paths(self._function_mode, lambda: self._is_withdrawing)
            self._patches.enter_context(hidden)
            yield
        finally:
            self._remove()
            self.undo_patches()

    def undo_patches(self) -> None:
        """Once the modes are off, and outside inference mode."""
        self._patches.close()

    def withdraw(self) -> None:
        """At the next point where none of PyTorch's own code counts on them."""
        self._is_withdrawing = True
        if self._are_on and sys.getprofile() is self._outer_profiler:
            restore_profiler(self.remove_if_safe)

    def remove_if_safe(self, frame: types.FrameType, event: str = "", _: Any = None) -> None:
        if self._pause.depth or self.backward_passes or not self._are_on:
            return
        # A function that the user's code has just called cannot count on them yet.
        frames = (frame, frame.f_back or frame) if event == "call" else (frame,)
        is_users = any(trust.of_code(x.f_code, x.f_globals) is trust.Trust.USER for x in frames)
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
