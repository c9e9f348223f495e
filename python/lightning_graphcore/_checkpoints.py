"""The optimizer's entry in a checkpoint. docs/lightning.md has its format."""

from typing import Any

import torch

import poptorch
from poptorch._optimizer_link import restore_precision
from poptorch._step.session import RANDOM_VARIABLES, RUN_VARIABLES

RUN = "tremula"


def run_state(executor: poptorch.PoplarExecutor) -> dict[str, torch.Tensor]:
    variables = executor._compiled("A checkpoint").variables()
    return {name: variables.read(name) for name in RUN_VARIABLES if name in variables.held}


def load(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    restore_precision(optimizer, state)


def resume(executor: poptorch.PoplarExecutor, run: dict[str, torch.Tensor]) -> None:
    session = executor._compiled("Resuming")
    adapts = session.settings.automatic_loss_scaling
    session.restore({n: x for n, x in run.items() if adapts or n in RANDOM_VARIABLES})
    session.seed.is_own = True  # a checkpoint does not hold PyTorch's generator
