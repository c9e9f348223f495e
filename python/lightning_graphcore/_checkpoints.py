"""The optimizer's entry in a checkpoint. docs/lightning.md has its format."""

from typing import Any

import torch

import poptorch
from poptorch import _torch_state

RUN = "tremula"
_RANDOM_STATE = ("random/seed", "random/calls")
_RUN_VARIABLES = (*_RANDOM_STATE, "loss_scale", "optimizer/clean_updates")


def update_optimizer(executor: poptorch.PoplarExecutor, optimizer: torch.optim.Optimizer) -> None:
    """PopTorch's optimizers fetch their state themselves."""
    if executor._session and not isinstance(optimizer, poptorch.optim.Optimizer):
        _torch_state.download(executor._session, optimizer)


def run_state(executor: poptorch.PoplarExecutor) -> dict[str, torch.Tensor]:
    variables = executor._compiled("A checkpoint").variables()
    return {name: variables.read(name) for name in _RUN_VARIABLES if name in variables.held}


def load(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # PyTorch has rounded the moments to their parameters' type, in which small ones vanish.
    saved = (number for group in state["param_groups"] for number in group["params"])
    for number, parameter in zip(saved, (p for g in optimizer.param_groups for p in g["params"])):
        if number in state["state"]:
            optimizer.state[parameter].update(state["state"][number])


def resume(
    executor: poptorch.PoplarExecutor,
    optimizer: torch.optim.Optimizer,
    run: dict[str, torch.Tensor],
) -> None:
    session = executor._compiled("Resuming")
    if not isinstance(optimizer, poptorch.optim.Optimizer):
        _torch_state.upload(session, optimizer)
    adapts = session.settings.automatic_loss_scaling
    session.restore({n: x for n, x in run.items() if adapts or n in _RANDOM_STATE})
