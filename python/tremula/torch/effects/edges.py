"""Puts together what Python does at the edges of a program: NumPy, reports and TorchScript."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tremula.torch import private
from tremula.torch.effects import numpy_rules
from tremula.torch.effects.formulas import Number
from tremula.torch.effects.numbers import Numbers, pinned, plain
from tremula.torch.effects.numpy_calls import NumpyCalls
from tremula.torch.effects.reports import Reports
from tremula.torch.effects.samplers import Samplers
from tremula.torch.effects.scripts import Scripts
from tremula.torch.effects.shown_tensors import step_to_show
from tremula.torch.effects.sizes import Sizes
from tremula.torch.effects.steps import Step, Unfollowed
from tremula.torch.effects.texts import Texts
from tremula.torch.reads import flow, trust
from tremula.torch.reads.tracker import Tracker
from tremula.torch.tape.buffers import is_plain
from tremula.torch.tape.recorder import Recorder

_NUMPY = {name: getattr(np, name) for name in numpy_rules.UNDISPATCHED}
_FORMATTERS = [
    function.__code__
    for function in (
        torch.Tensor.__format__,
        torch.Tensor.__repr__,
        torch.overrides.handle_torch_function,
    )
]


def _formatting_frame() -> types.FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code in _FORMATTERS
        or trust.of_code(frame.f_code, frame.f_globals) is trust.Trust.OWN
    ):
        frame = frame.f_back
    return frame


class Edges:
    """Without `follow`, arrays may only become tensors. An export has no Python around it."""

    def __init__(self, tracker: Tracker, recorder: Recorder, numbers: Numbers) -> None:
        self._tracker, self._recorder, self._numbers = tracker, recorder, numbers
        self._entries = recorder.entries
        self.is_on = False
        self.numpy = NumpyCalls(tracker.snapshot, recorder, numbers)
        self.samplers = Samplers(tracker.snapshot, recorder, self.numpy)
        self._texts = Texts(self.numpy, recorder.obstacles)
        self.reports = Reports(tracker, recorder, self.numpy, self._texts)

    def follow(self, sizes: Sizes | None) -> None:
        tracker, numbers, self.is_on = self._tracker, self._numbers, True
        self.numpy.can_follow, self.numpy.formats = self._can_follow, self._formats
        self.samplers.is_recording_here = numbers.is_recording_here
        self.reports.is_recording_here = numbers.is_recording_here
        numbers.call_numpy, numbers.convert = self.numpy.call_by_its_rule, self.numpy.convert
        for name, function in _NUMPY.items():
            tracker.replace_function(np, name, function, self.numpy.replacement_for(function))
        tracker.frames.shadows.add_for_users(print, self.reports.print)
        tracker.frames.around_report = self.reports.around
        tracker.snapshot.followers.append(self.samplers.watch)
        tracker.attributes.expects_numpy = True
        if sizes:
            self.numpy.fix_sizes = functools.partial(self._fix_sizes, sizes)
        Scripts(tracker, numbers.is_recording_here, self.numpy.fix_sizes)

    def _fix_sizes(self, sizes: Sizes, tensor: torch.Tensor) -> None:
        """For code that reads them unseen."""
        with self._recorder.pause:
            for size in sizes.read(torch.Tensor.size, (tensor,), {}):
                pinned(size)

    def _can_follow(self) -> bool:
        """A scan's body is recorded once for all its iterations."""
        is_recording = self.is_on and self._numbers.is_recording_here()
        is_outside_scans = self._recorder.entries is self._entries
        return is_recording and is_outside_scans and self._numbers.may_disguise()

    def array_of(self, tensor: torch.Tensor, **options: Any) -> Any:
        self._tracker.attributes.pending_numpy = None
        return self.numpy.of_tensor(tensor, **options)

    def format_tensor(self, tensor: torch.Tensor, spec: str) -> Any:
        """NotImplemented if its values must be assumed."""
        if not spec and (tensor.dim() or tensor.dtype == torch.bool):
            return self._whole_text(format, tensor)
        is_scalar = type(tensor) is torch.Tensor and is_plain(tensor) and not tensor.dim()
        if not (is_scalar and self._can_follow()) or tensor.is_complex():
            return NotImplemented
        frame = _formatting_frame()
        if tensor.dtype == torch.bool or not flow.way_of_text(frame, format):
            return NotImplemented
        is_followed = self._formats(format, number := self._numbers.item(tensor), (spec,), frame)
        return format(plain(number), spec) if is_followed else NotImplemented

    def repr_tensor(self, tensor: torch.Tensor, **options: Any) -> Any:
        """The same."""
        return NotImplemented if any(options.values()) else self._whole_text(repr, tensor)

    def _whole_text(self, function: Callable[[Any], str], tensor: torch.Tensor) -> Any:
        if not self._can_follow():
            return NotImplemented
        with private.unrecorded(), contextlib.suppress(Unfollowed):
            step = step_to_show(tensor, self._tracker.snapshot, self._recorder)
            if self._formats(function, step, (), _formatting_frame()):
                return function(tensor)
        return NotImplemented

    def _formats(
        self, function: Callable[..., Any], stand_in: Any, spec: Any, frame: types.FrameType
    ) -> bool:
        with self._recorder.pause:
            is_followed = trust.of_code(frame.f_code, frame.f_globals) is trust.Trust.USER
            if not (is_followed and self._can_follow()):
                return False
            operand = self.numpy.operand_of(stand_in)
            is_data = type(operand) in (Step, Number)
            return is_data and self._texts.follow(function, operand, spec, frame)

    def finish(self) -> None:
        """At the call's end, while operators are still recorded. Nothing after it is followed."""
        self._texts.finish()
        self.is_on = False
        if not self._recorder.obstacles.first:
            with self._recorder.noting():
                self.samplers.finish()
                self.reports.finish()
                self.numpy.state.finish()

    def close(self) -> None:
        self._texts.close()
        self.samplers.close()
        self.numpy.state.close()

    def release(self) -> None:
        for part in (self.numpy.state, self.samplers, self.reports):
            vars(part).clear()
