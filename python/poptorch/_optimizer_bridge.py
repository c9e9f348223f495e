"""Reads an optimizer's settings for the engine, and moves its state to and from the engine."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch

import tremula._engine as _engine
from poptorch import optim
from poptorch._checks import expect
from poptorch._step.session import Session
from poptorch._step.settings import OptimizerSettings, OptimizerStructure, TracedOptimizer
from tremula.core.store import Role
from tremula.errors import located, strict
from tremula.log import logger

# AdamW derives from Adam, so it comes first.
_KINDS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop, optim.LAMB)
STEP = "optimizer/step"
_ADAM_KEYS = {"first": "Accl1___", "second": "Accl2___"}
_STATE_KEYS = {
    "SGD": {"first": "Accl___"},
    "RMSprop": {"second": "Accl1___", "mean": "Accl2___", "first": "Accl3___"},
}


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate's wrapper only decides when to step, which a call does by itself."""
    is_wrapper = type(optimizer).__module__.startswith("accelerate.")
    return optimizer.optimizer if is_wrapper else optimizer


def is_traced(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it needs more than the IPU's optimizers had, which are the engine's own."""
    if strict() or isinstance(optimizer, optim.Optimizer | torch.optim.LBFGS):
        return False
    if isinstance(optimizer, _KINDS):
        return any(g.get("amsgrad") or g.get("maximize") for g in optimizer.param_groups)
    return isinstance(optimizer, torch.optim.Optimizer)


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    if is_traced(optimizer):
        return f"traced {type(optimizer).__name__}"
    kinds = [kind for kind in _KINDS if isinstance(optimizer, kind)]
    others = "SGD, Adam, AdamW or RMSprop" if strict() else "any optimizer but LBFGS"
    expect(
        kinds,
        f"{type(optimizer).__name__} is not supported. Use {others} from torch.optim, or one from "
        "poptorch.optim.",
    )
    return kinds[0].__name__


def _traced(optimizer: torch.optim.Optimizer, members: dict[str, int]) -> TracedOptimizer:
    groups = tuple(
        {
            key: x.item() if torch.is_tensor(x) else copy.copy(x)
            for key, x in group.items()
            if key != "params"
        }
        for group in optimizer.param_groups
    )
    names = tuple(tuple(n for n, own in members.items() if own == k) for k in range(len(groups)))
    return TracedOptimizer(optimizer, groups, names)


def _form_of(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return list(map(_form_of, setting))
    return (
        type(setting)
        if isinstance(setting, float | int) and not isinstance(setting, bool)
        else setting
    )


def _values(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> dict[str, float]:
    if group.get("amsgrad") or group.get("maximize"):
        raise ValueError(
            located(
                "amsgrad and maximize are not supported. Leave them out; to maximize, negate the "
                "loss."
            )
        )
    beta1, beta2 = group.get("betas") or (group.get("momentum", 0), group.get("alpha", 0))
    combined = getattr(optimizer, "use_combined_accum", False)
    values = {
        "beta1": beta1,
        "beta2": beta2,
        "bias_correction": getattr(optimizer, "bias_correction", True),
        "max_weight_norm": group.get("max_weight_norm") or optim._DEFAULT_MAX_WEIGHT_NORM,
        "max_grad_norm": getattr(optimizer, "max_grad_norm", None) or math.inf,
        "max_grad_value": getattr(optimizer, "_max_grad_value", None) or math.inf,
        "velocity_scaling": group.get("velocity_scaling", 1) if combined else 1,
    }
    return {name: float(values.get(name, group.get(name, 0))) for name in _engine.HYPER_NAMES}


def read_settings(
    optimizer: torch.optim.Optimizer, parameters: Iterable[tuple[str, torch.Tensor]]
) -> OptimizerSettings:
    """Parameters that the optimizer does not hold get a last group, with its defaults."""
    kind, groups = kind_of(optimizer), list(optimizer.param_groups)
    if kind == "Adam" and optimizer.defaults.get("decoupled_weight_decay"):
        kind = "AdamW"
    held = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    members = {name: held.get(id(p), len(groups)) for name, p in parameters}
    if len(groups) in members.values():
        groups.append(optimizer.defaults)
    traced = _traced(optimizer, members) if is_traced(optimizer) else None
    values = tuple(_values(optimizer, {} if traced else group) for group in groups)

    def dtype(*names: str) -> torch.dtype:
        return next(
            (getattr(optimizer, name) for name in names if hasattr(optimizer, name)), torch.float32
        )

    structure = OptimizerStructure(
        kind=kind,
        groups=tuple(
            (bool(g.get("momentum")), bool(g.get("nesterov")), bool(g.get("centered")))
            for g in groups
        ),
        members=tuple(members.items()),
        clip_gradients=values[0]["max_grad_norm"] < math.inf,
        clamp_gradients=values[0]["max_grad_value"] < math.inf,
        tensorflow_variant=getattr(optimizer, "use_tf_variant", False),
        accumulator_type=dtype("accum_type"),
        first_moment_type=dtype("first_order_momentum_accum_type", "velocity_accum_type"),
        second_moment_type=dtype("second_order_momentum_accum_type"),
        traced_groups=repr([_form_of(list(g.items())) for g in traced.groups]) if traced else "",
    )
    return OptimizerSettings(
        structure, values, float(getattr(optimizer, "loss_scaling", 1)), traced
    )


def warn_of_surprises(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> None:
    if is_traced(optimizer):
        return
    if type(optimizer).__module__.partition(".")[0] not in ("torch", "poptorch"):
        logger.warning(
            located(
                f"{type(optimizer).__name__} runs as plain {kind_of(optimizer)}: its own methods "
                "are never called."
            )
        )
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if missing := [
        n for n, p in module.named_parameters() if p.requires_grad and id(p) not in held
    ]:
        logger.warning(
            located(
                f"The optimizer does not hold {', '.join(missing)}, which will be trained with its "
                "default settings. Build the optimizer after the model is complete, or set "
                "requires_grad to False."
            )
        )


def moment_of(variable: str) -> tuple[str, str]:
    """Which moment an optimizer's variable is, and of which parameter, if of any."""
    moment, _, parameter = variable.removeprefix("optimizer/").partition("/model/")
    return moment, parameter


def _state_keys(session: Session, kind: str) -> dict[str, str]:
    """PopTorch's name for each of the engine's moments."""
    prefixes, keys = _STATE_KEYS.get(kind, _ADAM_KEYS), {}
    for name in session.variables(Role.optimizer).held:
        moment, parameter = moment_of(name)
        if parameter:
            keys[name] = prefixes[moment] + parameter
    return keys


def download_state(session: Session, settings: OptimizerSettings) -> dict[str, Any]:
    variables = session.variables(Role.optimizer)
    state = {
        key: variables.read(name)
        for name, key in _state_keys(session, settings.structure.kind).items()
    }
    parameters = {"lossScaling_FLOAT": session.variables().read(_engine.LOSS_SCALE)}
    for name, group in settings.structure.members if STEP in variables.held else ():
        groups = session.settings.weight_groups.get(name)
        state[f"Step___{name}"] = variables.read(STEP).repeat([max(groups) + 1] if groups else [])
        parameters[f"learningRate___specific___{name}"] = torch.tensor(settings.values[group]["lr"])
    return {"ipu_state": state, "ipu_param": parameters}


def upload_state(session: Session, kind: str, saved: dict[str, Any], with_loss_scale: bool) -> None:
    variables, state = session.variables(Role.optimizer), saved["ipu_state"]
    for name, key in _state_keys(session, kind).items():
        if key in state:
            variables.write(name, state[key])
        else:
            logger.warning(
                located(f"The optimizer's state has no '{key}', so the device keeps its own.")
            )
    if steps := [value for key, value in state.items() if key.startswith("Step___")]:
        variables.write(STEP, steps[0].flatten()[0].double(), Role.optimizer)
    if with_loss_scale and "lossScaling_FLOAT" in (saved["ipu_param"] or ()):
        session.variables().write(_engine.LOSS_SCALE, saved["ipu_param"]["lossScaling_FLOAT"])
