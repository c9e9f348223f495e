"""Averages gradients over the replicas."""

from typing import Any

from tremula.tensorflow import private

from ..ops.cross_replica_ops import cross_replica_mean
from .ipu_optimizer import IpuOptimizer


class CrossReplicaOptimizer(IpuOptimizer):
    def __init__(self, opt: Any, name: str = "CrossReplicaOptimizer") -> None:
        super().__init__(opt, name)

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Any:
        means = [(g if g is None else cross_replica_mean(g), v) for g, v in grads_and_vars]
        with private.in_strategy(None):  # an IPUStrategy would sum them again
            return super().apply_gradients(means, global_step, name)
