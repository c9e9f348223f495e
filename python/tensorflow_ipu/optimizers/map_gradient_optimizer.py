"""Changes gradients as they are computed."""

from collections.abc import Callable
from typing import Any

from .ipu_optimizer import IpuOptimizer


class MapGradientOptimizer(IpuOptimizer):
    def __init__(
        self,
        wrapped_optimizer: Any,
        gradient_mapping_function: Callable[[Any, Any], Any],
        name: str = "MapGradientOptimizer",
    ) -> None:
        super().__init__(wrapped_optimizer, name)
        self._map = gradient_mapping_function

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return [(self._map(g, v), v) for g, v in super().compute_gradients(*args, **kwargs)]
