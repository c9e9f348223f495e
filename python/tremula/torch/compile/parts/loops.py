"""Finds the training loop on the stack, by comparing two of its steps."""

import sys
import types

from tremula.source.sites import sites_of
from tremula.torch.compile.blame import is_followed
from tremula.torch.compile.parts.plan import Plan, give_sites


def users_frames() -> list[types.FrameType]:
    """From the outermost."""
    frames = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        if is_followed(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


class LoopFinder:
    """It compares two steps in a row, ever more rarely. The frames in both hold the loop."""

    def __init__(self) -> None:
        self._steps = 0
        self._before: list[types.FrameType] = []

    def note_step(self, plan: Plan) -> None:
        """Of one that runs in PyTorch."""
        is_first_of_two = self._steps == 0 or self._steps.bit_count() == 1 < self._steps
        frames = users_frames() if self._before or is_first_of_two else []
        shared = sum(a is b for a, b in zip(self._before, frames))
        self._steps, self._before = self._steps + 1, frames if is_first_of_two else []
        if not shared:
            return
        loop, called = frames[shared - 1], frames[shared:]
        sites = sites_of(loop.f_code)
        is_in_reach = bool(sites)  # otherwise only its next call will have sites
        sites = sites or give_sites([loop.f_code]).get(loop.f_code)
        if sites and plan.has_loop(sites, loop.f_lineno):
            plan.add_loop(sites, loop.f_lineno)
            if is_in_reach:
                return
        for frame in called:
            if sites := give_sites([frame.f_code]).get(frame.f_code):
                plan.add_function(sites, patience=1)
                return
