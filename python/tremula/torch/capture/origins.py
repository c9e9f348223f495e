"""Tells each node its source line, layer and pipeline stage."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from tremula.errors import user_line
from tremula.torch import private


class Origin(NamedTuple):
    line: str
    layer: str
    stage: int
    ipu: int
    region: int = 0
    backward: bool = False


class Origins:
    def __init__(self, layers: dict[int, str], placement: Callable[[], tuple[int, int]]) -> None:
        """`layers` names the modules by id. `placement` gives the current stage and IPU,
        or raises if no operation may run now."""
        self._layers = layers
        self._placement = placement
        self._of_autograd_nodes: dict[int, Origin] = {}
        self._last = Origin("", "", 0, 0)
        self.in_forward = True
        self.region = 0  # counts recomputation checkpoints
        self.stages: set[int] = set()

    def current(self) -> Origin:
        """A backward operation has the origin of its forward one."""
        if self.in_forward:
            self._last = Origin(user_line(), self._layer(), *self._placement(), self.region)
            self.stages.add(self._last.stage)
            # Autograd has just made this operation's node, if it needs one.
            self._of_autograd_nodes.setdefault(private.next_node_number() - 1, self._last)
            return self._last
        if node := private.running_node():
            self._last = self._of_autograd_nodes.get(private.node_number(node), self._last)
        return self._last._replace(backward=True)

    def _layer(self) -> str:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name != private.MODULE_CALL:
            frame = frame.f_back
        return self._layers.get(id(frame.f_locals.get("self")), "") if frame else ""
