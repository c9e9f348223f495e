"""On an IPU this put each gradient on its layer's shard."""

from typing import Any

from .ipu_optimizer import IpuOptimizer


class ShardedOptimizer(IpuOptimizer):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, "ShardedOptimizer")
