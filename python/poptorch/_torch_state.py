"""Moves the engine's moments to and from a torch.optim optimizer, in that one's own format."""

from collections.abc import Iterator

import torch

from poptorch._optimizer_bridge import STEP, is_traced, kind_of, moment_of
from poptorch._step.session import Session
from tremula.core.store import Role

_ADAM_KEYS = {"first": "exp_avg", "second": "exp_avg_sq"}
_KEYS = {
    "SGD": {"first": "momentum_buffer"},
    "RMSprop": {"first": "momentum_buffer", "second": "square_avg", "mean": "grad_avg"},
}


def _moments(
    session: Session, optimizer: torch.optim.Optimizer
) -> Iterator[tuple[str, torch.Tensor, str]]:
    """Each one's variable, its parameter, and its key in that parameter's state."""
    keys = {} if is_traced(optimizer) else _KEYS.get(kind_of(optimizer), _ADAM_KEYS)
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for variable in session.variables(Role.optimizer).held:
        moment, name = moment_of(variable)
        if name and id(session.weights.tensors[name]) in held:
            yield variable, session.weights.tensors[name], keys.get(moment, moment)


def download(session: Session, optimizer: torch.optim.Optimizer) -> None:
    variables = session.variables(Role.optimizer)
    for variable, parameter, key in _moments(session, optimizer):
        optimizer.state[parameter][key] = variables.read(variable)
        if kind_of(optimizer) != "SGD" and not is_traced(optimizer):
            optimizer.state[parameter]["step"] = variables.read(STEP).float()


def upload(session: Session, optimizer: torch.optim.Optimizer) -> None:
    variables = session.variables(Role.optimizer)
    for variable, parameter, key in _moments(session, optimizer):
        state = optimizer.state.get(parameter, {})
        if state.get(key) is not None:
            variables.write(variable, state[key])
        if "step" in state and not is_traced(optimizer):
            variables.write(STEP, torch.as_tensor(state["step"]).double(), Role.optimizer)
