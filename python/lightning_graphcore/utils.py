"""A private name of Graphcore's package that programs import all the same."""

from typing import Any

import torch

_STEPS = {
    "training": "training_step",
    "testing": "test_step",
    "sanity_checking": "validation_step",
    "validating": "validation_step",
    "predicting": "predict_step",
}


class _LightningModuleWrapperBase(torch.nn.Module):
    """Its `forward` is the step of the stage that the module's trainer is in."""

    def __init__(self, forward_module: Any) -> None:
        super().__init__()
        self.lightning_module = forward_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        running = (step for stage, step in _STEPS.items() if getattr(module._trainer, stage, False))
        return getattr(module, next(running, "__call__"))(*args, **kwargs)
