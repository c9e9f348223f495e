"""The engine's moments in the two formats of checkpoints: PyTorch's and PopTorch's."""

from typing import Any

import torch

from poptorch._step.moments import Moments
from poptorch._step.settings import OptimizerSettings

# For each of the engine's moments, PyTorch's key and PopTorch's prefix.
_ADAM = {"first": ("exp_avg", "Accl1___"), "second": ("exp_avg_sq", "Accl2___")}
_NAMES = {
    "SGD": {"first": ("momentum_buffer", "Accl___")},
    "RMSprop": {
        "second": ("square_avg", "Accl1___"),
        "mean": ("grad_avg", "Accl2___"),
        "first": ("momentum_buffer", "Accl3___"),
    },
}


def _names(settings: OptimizerSettings) -> dict[str, tuple[str, str]]:
    return _NAMES.get(settings.structure.kind, _ADAM) | {"step": ("step", "Step___")}


def _scalings(settings: OptimizerSettings) -> dict[str, float]:
    """By which the engine's velocities are larger than PyTorch's."""
    return {n: settings.values[g]["velocity_scaling"] for n, g in settings.structure.members}


def to_torch(moments: Moments, settings: OptimizerSettings) -> Moments:
    """Each weight's entry in `optimizer.state`. One that has had no step has none."""
    if settings.traced:
        return moments
    names, scalings, states = _names(settings), _scalings(settings), {}
    for weight, own in moments.items():
        state = {names[moment][0]: value for moment, value in own.items()}
        if (step := state.pop("step", None)) is not None and settings.structure.counts_steps:
            state["step"] = step.float()
        if scalings.get(weight, 1) != 1:
            state = {key: value / scalings[weight] for key, value in state.items()}
        if state and (step is None or step > 0):
            states[weight] = state
    return states


def from_torch(states: dict[str, dict[str, Any]], settings: OptimizerSettings) -> Moments:
    if settings.traced:
        return {
            n: {k: x for k, x in own.items() if torch.is_tensor(x)} for n, own in states.items()
        }
    names, scalings, moments = _names(settings), _scalings(settings), Moments()
    for weight, state in states.items():
        given = {moment: key for moment, (key, _) in names.items() if state.get(key) is not None}
        own = moments[weight] = {
            m: torch.as_tensor(state[k], device="cpu") for m, k in given.items()
        }
        if "step" in own:
            own["step"] = own["step"].double()
        if "first" in own and scalings.get(weight, 1) != 1:
            own["first"] = own["first"] * scalings[weight]
    return moments


def to_ipu(moments: Moments, settings: OptimizerSettings) -> dict[str, torch.Tensor]:
    names = _names(settings)
    return {names[m][1] + weight: x for weight, own in moments.items() for m, x in own.items()}


def from_ipu(state: dict[str, torch.Tensor], settings: OptimizerSettings) -> Moments:
    return {
        weight: {
            moment: state[prefix + weight]
            for moment, (_, prefix) in _names(settings).items()
            if prefix + weight in state
        }
        for weight, _ in settings.structure.members
    }
