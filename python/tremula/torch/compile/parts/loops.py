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
        self._forward: tuple[int, list[types.CodeType]] = 0, []  # shared frames, and their callees

    @property
    def is_searching(self) -> bool:
        return bool(self._before)

    def note_forward(self) -> None:
        """Of the first layer that runs between two steps."""
        frames = users_frames()
        shared = self._shared(frames)
        self._forward = shared, [x.f_code for x in frames[shared:]]

    def _shared(self, frames: list[types.FrameType]) -> int:
        return sum(a is b for a, b in zip(self._before, frames))

    def note_step(self, plan: Plan) -> bool:
        """Of one that runs in PyTorch. Tells whether a search has ended with it."""
        self._steps += 1
        if not self._before:
            if self._steps.bit_count() == 1:
                self._before, self._tries = users_frames(), 0
            return False
        frames, (depth, forward), self._forward = users_frames(), self._forward, (0, [])
        shared = self._shared(frames)
        if any(_key(x) in self._loops for x in frames[shared:]):  # an epoch has just ended
            self._before = frames
            return False
        self._tries += 1
        # One iteration may make several steps, as a GAN's does.
        update, forward = [x.f_code for x in frames[shared:]], forward * (depth == shared)
        is_found = shared > 0 and _add_parts(plan, frames[shared - 1], update, forward)
        if is_found:
            self._loops.add(_key(frames[shared - 1]))
        if is_found or self._tries >= _MOST_TRIES:
            self._before = []
        return not self._before


def _key(frame: types.FrameType) -> tuple[str, int]:
    """Its code changes when it gets sites."""
    return frame.f_code.co_filename, frame.f_code.co_firstlineno


def _add_parts(
    plan: Plan, loop: types.FrameType, update: list[types.CodeType], forward: list[types.CodeType]
) -> bool:
    """It gets the calls that lead from the loop to the optimizer's step, and to the model."""
    if _key(loop) in plan.loops_left_to_callees:
        _add_outermost(plan, update)
        return True
    sites = sites_of(loop.f_code)
    is_in_reach = bool(sites)  # otherwise only its next call will have sites
    has_both_passes = forward[:1] != update[:1] and any("backward" in x.co_names for x in forward)
    if not is_in_reach and has_both_passes and _add_outermost(plan, forward):
        plan.loops_left_to_callees.add(_key(loop))  # whose work its body would compile again
        _add_outermost(plan, update)
        return True
    sites = sites or give_sites([loop.f_code]).get(loop.f_code)
    has_loop = sites is not None and plan.has_loop(sites, loop.f_lineno)
    if sites and has_loop:
        plan.add_loop(sites, loop.f_lineno)
    return (has_loop and is_in_reach) or _add_outermost(plan, update) or has_loop


def _add_outermost(plan: Plan, calls: list[types.CodeType]) -> bool:
    """The first of them that can have parts."""
    for code in calls:
        if sites := give_sites([code]).get(code):
            plan.add_function(sites, patience=1)
            return True
    return False
