"""The base of the wrappers."""

from typing import Any

import tensorflow as tf


class IpuOptimizer(tf.compat.v1.train.Optimizer):
    """Passes everything on to `opt`."""

    def __init__(self, opt: Any, name: str = "IpuOptimizer") -> None:
        super().__init__(use_locking=False, name=name)
        self._opt = opt

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Any:
        # Keras's optimizers take neither.
        given = {"global_step": global_step, "name": name}
        return self._opt.apply_gradients(
            grads_and_vars, **{k: v for k, v in given.items() if v is not None}
        )

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._opt.get_slot_names()

    def variables(self) -> Any:
        return self._opt.variables()
