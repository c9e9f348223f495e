"""Finds the training loop on the stack, by comparing two of its steps."""

import sys
import types

from tremula.source.sites import sites_of
from tremula.torch.compile.blame import is_followed
from tremula.torch.compile.parts.plan import Plan, give_sites

_MOST_TRIES = 8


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
    """It compares a step with the next few, ever more rarely. The frames in both hold the loop."""

    def __init__(self) -> None:
        self._steps = self._tries = 0
        self._before: list[types.FrameType] = []
        self._loops: set[tuple[str, int]] = set()  # the functions that hold those it has found

    def note_step(self, plan: Plan) -> bool:
        """Of one that runs in PyTorch. Tells whether a search has ended with it."""
        self._steps += 1
        if not self._before:
            if self._steps.bit_count() == 1:
                self._before, self._tries = users_frames(), 0
            return False
        frames = users_frames()
        shared = sum(a is b for a, b in zip(self._before, frames))
        if any(_key(x) in self._loops for x in frames[shared:]):  # an epoch has just ended
            self._before = frames
            return False
        self._tries += 1
        # One iteration may make several steps, as a GAN's does.
        is_found = shared > 0 and _add_parts(plan, frames[shared - 1], frames[shared:])
        if is_found:
            self._loops.add(_key(frames[shared - 1]))
        if is_found or self._tries >= _MOST_TRIES:
            self._before = []
        return not self._before


def _key(frame: types.FrameType) -> tuple[str, int]:
    """Its code changes when it gets sites."""
    return frame.f_code.co_filename, frame.f_code.co_firstlineno


def _add_parts(plan: Plan, loop: types.FrameType, called: list[types.FrameType]) -> bool:
    sites = sites_of(loop.f_code)
    is_in_reach = bool(sites)  # otherwise only its next call will have sites
    sites = sites or give_sites([loop.f_code]).get(loop.f_code)
    has_loop = sites is not None and plan.has_loop(sites, loop.f_lineno)
    if sites and has_loop:
        plan.add_loop(sites, loop.f_lineno)
    for frame in () if has_loop and is_in_reach else called:
        if sites := give_sites([frame.f_code]).get(frame.f_code):
            plan.add_function(sites, patience=1)
            return True
    return has_loop
