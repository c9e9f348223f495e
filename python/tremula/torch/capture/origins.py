"""Tells each node its source line, layer and pipeline stage."""

from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch

import tremula._engine as _engine
from tremula.errors import Error, is_users, line_of
from tremula.torch import private


class Origin(NamedTuple):
    line: str
    layer: str
    stage: int
    ipu: int
    region: int = 0
    backward: bool = False


def _calls_a_layer(frame: FrameType) -> bool:
    return frame.f_code.co_name == private.MODULE_CALL


class Origins:
    def __init__(self, layers: dict[int, str], placement: Callable[[], tuple[int, int]]) -> None:
        """`layers` names the modules by id. `placement` gives the current stage and IPU,
        or raises if no operation may run now."""
        self._layers = layers
        self._placement = placement
        self._users_frame = _engine.FrameSearch(is_users).find
        self._layers_frame = _engine.FrameSearch(_calls_a_layer).find
        self._of_autograd_nodes: dict[int, Origin] = {}
        self._last = Origin("", "", 0, 0)
        self.in_forward = True
        self.region = 0  # counts recomputation checkpoints
        self.stages: set[int] = set()
        self.is_pipeline = False
        self._stage_of: dict[int, int] = {}  # that wrote each storage

    def current(self) -> Origin:
        """A backward operation has the origin of its forward one."""
        if self.in_forward:
            line = line_of(self._users_frame())
            self._last = Origin(line, self._layer(), *self._placement(), self.region)
            self.stages.add(self._last.stage)
            # Autograd has just made this operation's node, if it needs one.
            self._of_autograd_nodes.setdefault(private.next_node_number() - 1, self._last)
            return self._last
        if node := private.running_node():
            self._last = self._of_autograd_nodes.get(private.node_number(node), self._last)
        return self._last._replace(backward=True)

    def check_flow(self, operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        """A pipeline's stage may be entered again, but not with the data of a later one."""
        stage = self._last.stage
        source = max((self._stage_of.get(private.storage_id(x), 0) for x in operands), default=0)
        if source > stage:
            raise Error(
                f"This is in pipeline stage {stage}, but follows stage {source}, whose result it "
                "uses. Reorder the stages, or use poptorch.AutoStage.AutoIncrement or "
                "poptorch.ShardedExecution."
            )
        self._stage_of |= {private.storage_id(x): stage for x in results if x.numel()}

    def _layer(self) -> str:
        frame = self._layers_frame()
        return self._layers.get(id(frame.f_locals.get("self")), "") if frame else ""
