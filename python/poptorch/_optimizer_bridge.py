"""Reads an optimizer's settings for the engine."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch

import tremula._engine as _engine
from poptorch import optim
from poptorch._checks import expect
from poptorch._differences import Difference
from poptorch._step.settings import OptimizerSettings, OptimizerStructure, TracedOptimizer
from tremula.errors import located, strict
from tremula.log import WarnOnce
from tremula.torch import private

_TABLE_ROWS = 2048
# AdamW derives from Adam, so it comes first.
_KINDS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop, optim.LAMB)
_OF_THE_WHOLE = (
    *("loss_scaling", "max_grad_norm", "use_tf_variant", "use_combined_accum"),
    *("velocity_accum_type", *optim._MOMENT_TYPES),
)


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


def _check_group(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
    if group.get("amsgrad"):
        raise ValueError(located("amsgrad is not supported. Leave it out."))
    for name in _OF_THE_WHOLE:
        is_shared = name in getattr(optimizer, "_SHARED", ())
        if name in group and is_shared and group[name] != getattr(optimizer, name):
            raise ValueError(
                located(f"A parameter group cannot have its own {name}. Give it to the optimizer.")
            )


def _flags(kind: str, group: dict[str, Any]) -> tuple[bool, ...]:
    decoupled = group.get("decoupled_weight_decay", kind == "AdamW")
    own = group.get("momentum"), group.get("nesterov"), group.get("centered"), decoupled
    return (*map(bool, own), bool(group.get("maximize")))


def _has_undecayed_table(group: dict[str, Any]) -> bool:
    """Other groups take their decay as data, so that a change of it needs no compilation."""
    if group.get("weight_decay") or group.get("momentum"):
        return False
    with private.without_function_hooks():
        return any(p.dim() and len(p) >= _TABLE_ROWS for p in group.get("params", ()))


def _dampening(group: dict[str, Any]) -> Any:
    """PyTorch ignores it without momentum."""
    dampening = group.get("dampening", 0)
    return dampening if dampening and (group.get("momentum") or strict()) else 0


def _values(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> dict[str, float]:
    _check_group(optimizer, group)
    is_adam = not isinstance(optimizer, torch.optim.SGD | torch.optim.RMSprop)
    others = group.get("momentum", 0), group.get("alpha", 0)
    beta1, beta2 = group.get("betas", others) if is_adam else others
    combined = getattr(optimizer, "use_combined_accum", False)
    values = {
        "beta1": beta1,
        "beta2": beta2,
        "bias_correction": optim._corrects_bias(optimizer, group),
        "max_weight_norm": optim._max_weight_norm(group),
        "max_grad_norm": getattr(optimizer, "max_grad_norm", None) or math.inf,
        "max_grad_value": getattr(optimizer, "_max_grad_value", None) or math.inf,
        "dampening": _dampening(group),
        "velocity_scaling": group.get("velocity_scaling", 1) if combined else 1,
    }
    return {name: float(values.get(name, group.get(name, 0))) for name in _engine.HYPER_NAMES}


def read_settings(
    optimizer: torch.optim.Optimizer,
    parameters: Iterable[tuple[str, torch.Tensor]],
    steps_on_host: bool,
) -> OptimizerSettings:
    """Parameters that the optimizer does not hold get a last group, with its defaults. An IPU
    trained them with those."""
    kind, groups = kind_of(optimizer), list(optimizer.param_groups)
    if kind == "Adam" and optimizer.defaults.get("decoupled_weight_decay"):
        kind = "AdamW"
    held = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
    members = {name: held.get(id(p), len(groups)) for name, p in parameters}
    left_out = frozenset(name for name, number in members.items() if number == len(groups))
    if left_out:
        groups.append(optimizer.defaults)
    traced = _traced(optimizer, members) if is_traced(optimizer) else None
    values = tuple(_values(optimizer, {} if traced else group) for group in groups)

    def dtype(*names: str) -> torch.dtype:
        return next(
            (getattr(optimizer, name) for name in names if hasattr(optimizer, name)), torch.float32
        )

    clips = values[0]["max_grad_norm"] < math.inf
    # A hook may use any weight's gradient, but the engine must not count those in its norm.
    has_all_gradients = (steps_on_host and not clips) or (bool(left_out) and strict())
    traced_form = None
    if traced and not steps_on_host:
        forms = [_form_of(list(group.items())) for group in traced.groups]
        traced_form = forms, private.own_attributes(optimizer)
    structure = OptimizerStructure(
        kind=kind,
        groups=tuple(_flags(kind, group) for group in groups),
        members=tuple(members.items()),
        clip_gradients=clips,
        clamp_gradients=values[0]["max_grad_value"] < math.inf,
        tensorflow_variant=getattr(optimizer, "use_tf_variant", False),
        accumulator_type=dtype("accum_type"),
        first_moment_type=dtype("first_order_momentum_accum_type", "velocity_accum_type"),
        second_moment_type=dtype("second_order_momentum_accum_type"),
        undecayed_tables=tuple(
            n for n, g in enumerate(groups) if kind == "SGD" and _has_undecayed_table(g)
        ),
        traced_groups=repr(traced_form) if traced_form else "",
        untrained=frozenset() if has_all_gradients else left_out,
        steps_on_host=steps_on_host,
    )
    return OptimizerSettings(
        structure, values, float(getattr(optimizer, "loss_scaling", 1)), traced
    )


def warn_of_surprises(
    optimizer: torch.optim.Optimizer, weights: dict[str, torch.Tensor], warn: WarnOnce
) -> None:
    groups = optimizer.param_groups
    is_sgd = isinstance(optimizer, torch.optim.SGD) and not is_traced(optimizer)
    if is_sgd and any(group["dampening"] and group["momentum"] for group in groups):
        warn(Difference.DAMPENING, Difference.DAMPENING.warning(""))
    held = {id(p) for group in groups for p in group["params"]}
    if held and weights and held.isdisjoint(map(id, weights.values())) and not strict():
        warn(
            "foreign",
            "The optimizer holds none of the model's weights, so nothing is trained. Build the "
            "optimizer after the model is complete.",
        )
