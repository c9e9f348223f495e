"""The optimizers. A training model reads their settings; `step()` is for running on the CPU."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch

from poptorch._checks import expect
from tremula.errors import located
from tremula.log import logger
from tremula.torch import private

_OLD_NAMES = {
    "biasCorrection": "bias_correction",
    "accumType": "accum_type",
    "firstOrderMomentumAccumType": "first_order_momentum_accum_type",
    "secondOrderMomentumAccumType": "second_order_momentum_accum_type",
}
_IGNORED = ("foreach", "capturable", "differentiable", "fused")
_MOMENT_TYPES = (
    "accum_type",
    "first_order_momentum_accum_type",
    "second_order_momentum_accum_type",
)
_DEFAULT_MAX_WEIGHT_NORM = 65500.0


class VariableAttributes:
    """Records which settings a program means to change. Here all of them may change."""

    def __init__(
        self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]
    ) -> None:
        self._variable_attributes = list(variable_attributes)
        self._allowed_attributes = list(allowed_attributes)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable_attributes

    def markAsConstant(self, attr: str) -> None:
        expect(
            attr in self._allowed_attributes, f"'{attr}' is not among {self._allowed_attributes}."
        )
        self._variable_attributes = [name for name in self._variable_attributes if name != attr]

    def markAsVariable(self, attr: str) -> None:
        self.markAsConstant(attr)
        self._variable_attributes.append(attr)


class Optimizer:
    """What PopTorch's optimizers add to PyTorch's: more settings, and the device's state."""

    _PARAMETERS: tuple[str, ...]  # after `params`, in order
    _SHARED: ClassVar[dict[str, Any]]  # the defaults of the settings that hold for all groups
    _PER_GROUP: ClassVar[
        dict[str, Any]
    ] = {}  # likewise for the groups' settings that PyTorch lacks

    _handed_back: dict[str, Any] | None  # by a device that has gone

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        kwargs = {_OLD_NAMES.get(name, name): value for name, value in kwargs.items()}
        unknown = [name for name in kwargs if name not in self._PARAMETERS[len(args) :]]
        if unknown or len(args) > len(self._PARAMETERS):
            raise TypeError(
                located(f"{type(self).__name__} takes {', '.join(self._PARAMETERS)}, once each.")
            )
        given = {
            n: v for n, v in (dict(zip(self._PARAMETERS, args)) | kwargs).items() if v is not None
        }
        if given.get("amsgrad"):
            raise ValueError(located("amsgrad is not supported. Leave it out."))
        for name, default in self._SHARED.items():
            setattr(self, name, given.get(name, default))
            if name.endswith("accum_type"):
                expect(
                    getattr(self, name) in (torch.float16, torch.bfloat16, torch.float32),
                    f"{name} must be a 16- or 32-bit float type.",
                )
        own = {*self._SHARED, *self._PER_GROUP, *_IGNORED}
        self._set_up(params, {name: value for name, value in given.items() if name not in own})
        for name, default in self._PER_GROUP.items():
            for group in (self.defaults, *self.param_groups):  # type: ignore[attr-defined]
                group.setdefault(name, given.get(name, default))
        allowed = [
            n
            for n in self._PARAMETERS
            if n not in (*_IGNORED, "maximize") and not n.endswith("accum_type")
        ]
        self.variable_attrs = VariableAttributes(
            [name for name in allowed if name in given], allowed
        )
        self._fetch_device_state: Callable[[], dict[str, Any] | None] = lambda: None
        self._device_state: dict[str, Any] | None = None
        self.ipu_state_is_dirty = False  # loaded here, and not yet on the device
        self.register_step_pre_hook(_before_step)  # type: ignore[attr-defined]

    def _set_up(self, params: Any, settings: dict[str, Any]) -> None:
        super().__init__(params, **settings)  # type: ignore[call-arg]

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*self._SHARED, "variable_attrs")}
        state = {
            "_device_state": self._current_device_state(),
            "ipu_state_is_dirty": self.has_state(),
        }
        return super().__getstate__() | own | state  # type: ignore[misc,operator]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if _before_step not in private.step_hooks(self):  # type: ignore[arg-type]
            self.register_step_pre_hook(_before_step)  # type: ignore[attr-defined]

    def _current_device_state(self) -> dict[str, Any] | None:
        fetch = getattr(self, "_fetch_device_state", None)  # a copy has none
        if fetch and not self.ipu_state_is_dirty:
            self._device_state = fetch() or self._device_state
        return self._device_state

    @property
    def host_state_is_dirty(self) -> bool:
        """The device's state is fetched at each use, so the host's is never stale."""
        return False

    def get_state_dict(self) -> dict[str, Any]:
        return self._current_device_state() or {"ipu_state": None, "ipu_param": None}

    def set_state_dict(self, state: dict[str, Any]) -> None:
        self.load_state_dict(
            {name: value for name, value in state.items() if name.startswith("ipu_")}
        )

    def has_state(self) -> bool:
        return self._current_device_state() is not None

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's entries, plus the device's moments (`ipu_state`) and settings (`ipu_param`)."""
        return super().state_dict() | self.get_state_dict()  # type: ignore[misc]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "ipu_state" not in state or "ipu_param" not in state:
            raise RuntimeError(
                located(
                    "This is not the state of a poptorch.optim optimizer: it lacks 'ipu_state' or "
                    "'ipu_param'."
                )
            )
        if "param_groups" in state:
            own = {"state": state.get("state", {}), "param_groups": state["param_groups"]}
            super().load_state_dict(own)  # type: ignore[misc]
            self._device_state, self.ipu_state_is_dirty = None, False
            self._loaded_entries = list(self.state.items())  # type: ignore[attr-defined]
        if state["ipu_state"] is not None:
            self._device_state = {name: state[name] for name in ("ipu_state", "ipu_param")}
            self.ipu_state_is_dirty = True


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Of a step on the CPU. Any closure runs first, since the gradients are needed here."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    with torch.enable_grad():
        loss = closure() if closure else None
    weights = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    if weights and optimizer.ipu_state_is_dirty:
        if not optimizer.state and any(
            k[:4] == "Accl" for k in optimizer._device_state["ipu_state"]
        ):
            logger.warning(
                located(
                    "The loaded moments are only in 'ipu_state', so step() starts without them. To "
                    "convert them, make one call of a training model and save the optimizer again."
                )
            )
        optimizer._device_state, optimizer.ipu_state_is_dirty = None, False
    if weights and 0 < (getattr(optimizer, "max_grad_norm", None) or 0) < math.inf:
        torch.nn.utils.clip_grad_norm_(weights, optimizer.max_grad_norm)
    return ((optimizer,), {"closure": lambda: loss}) if closure else None


def _corrects_bias(optimizer: Any, group: dict[str, Any]) -> bool:
    is_optional = hasattr(optimizer, "bias_correction")
    return not is_optional or group.get("bias_correction", optimizer.bias_correction)


def _max_weight_norm(group: dict[str, Any]) -> float:
    """At zero, the trust ratio is one."""
    given = group.get("max_weight_norm")
    return _DEFAULT_MAX_WEIGHT_NORM if given is None else given


@contextlib.contextmanager
def _without_device_state(optimizer: Any) -> Iterator[None]:
    """For pickling it beside a copy of that state."""
    held: dict[str, Any] = {
        name: vars(optimizer)[name]
        for name in ("_device_state", "_fetch_device_state")
        if isinstance(optimizer, Optimizer) and name in vars(optimizer)
    }
    for name in held:
        setattr(optimizer, name, None)
    if optimizer is not None:
        held["state"], optimizer.state = optimizer.state, collections.defaultdict(dict)
    try:
        yield
    finally:
        for name, value in held.items():
            setattr(optimizer, name, value)


class SGD(Optimizer, torch.optim.SGD):  # type: ignore[misc]
    _PARAMETERS = (
        *(
            "lr",
            "momentum",
            "dampening",
            "weight_decay",
            "nesterov",
            "maximize",
            "foreach",
            "differentiable",
        ),
        *(
            "loss_scaling",
            "velocity_scaling",
            "use_combined_accum",
            "accum_type",
            "velocity_accum_type",
            "max_grad_norm",
        ),
    )
    _SHARED = dict.fromkeys(("accum_type", "velocity_accum_type"), torch.float32) | {
        "loss_scaling": 1.0,
        "use_combined_accum": False,
        "max_grad_norm": math.inf,
    }
    _PER_GROUP: ClassVar = {"velocity_scaling": 1.0}


class Adam(Optimizer, torch.optim.Adam):  # type: ignore[misc]
    _PARAMETERS = (
        *(
            "lr",
            "betas",
            "eps",
            "weight_decay",
            "amsgrad",
            "foreach",
            "maximize",
            "capturable",
            "differentiable",
        ),
        *("fused", "loss_scaling", *_MOMENT_TYPES, "max_grad_norm"),
    )
    _SHARED = dict.fromkeys(_MOMENT_TYPES, torch.float32) | {
        "loss_scaling": 1.0,
        "max_grad_norm": math.inf,
    }


def _adam_step(optimizer: Any, closure: Callable[[], Any] | None, trust_ratio: bool) -> Any:
    """AdamW, or with the ratio LAMB. Unlike PyTorch's, it can leave out the bias correction."""
    with torch.enable_grad():
        loss = closure() if closure else None
    for group in optimizer.param_groups:
        beta1, beta2 = group["betas"]
        for p in (p for p in group["params"] if p.grad is not None):
            state, weight = optimizer.state[p], p.detach()
            if not state:
                state.update(
                    step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
            state["step"] += 1
            gradient = (-p.grad if group.get("maximize") else p.grad).to(state["exp_avg"].dtype)
            is_decoupled = trust_ratio or group.get("decoupled_weight_decay", True)
            if not is_decoupled and group["weight_decay"]:
                gradient = gradient + group["weight_decay"] * weight
            first = state["exp_avg"].lerp_(gradient, 1 - beta1)
            second = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
            if _corrects_bias(optimizer, group):
                first, second = (
                    first / (1 - beta1 ** float(state["step"])),
                    second / (1 - beta2 ** float(state["step"])),
                )
            update = first / (second.sqrt() + group["eps"])
            if not trust_ratio and is_decoupled:
                weight *= 1 - group["lr"] * group["weight_decay"]
            if trust_ratio:
                update += group["weight_decay"] * weight if group["weight_decay"] else 0
                size = weight.norm().clamp(max=_max_weight_norm(group))
                update *= size / update.norm() if size and update.norm() else 1
            weight -= group["lr"] * update
    return loss


class AdamW(Optimizer, torch.optim.AdamW):  # type: ignore[misc]
    _PARAMETERS = (
        *(
            "lr",
            "betas",
            "eps",
            "weight_decay",
            "amsgrad",
            "maximize",
            "foreach",
            "capturable",
            "differentiable",
        ),
        *("fused", "loss_scaling", "bias_correction", *_MOMENT_TYPES, "max_grad_norm"),
    )
    _SHARED = Adam._SHARED | {"bias_correction": True}

    def step(self, closure: Any = None) -> Any:
        return _adam_step(self, closure, trust_ratio=False)


class LAMB(Optimizer, torch.optim.Optimizer):  # type: ignore[misc]
    _PARAMETERS = (
        "lr",
        "betas",
        "eps",
        "weight_decay",
        "bias_correction",
        "loss_scaling",
        "max_weight_norm",
        *_MOMENT_TYPES,
    )
    _SHARED = dict.fromkeys(_MOMENT_TYPES, torch.float32) | {
        "loss_scaling": 1.0,
        "bias_correction": True,
    }
    _PER_GROUP: ClassVar = {"max_weight_norm": _DEFAULT_MAX_WEIGHT_NORM}

    def _set_up(self, params: Any, settings: dict[str, Any]) -> None:
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
        torch.optim.Optimizer.__init__(self, params, defaults | settings)

    def step(self, closure: Any = None) -> Any:
        return _adam_step(self, closure, trust_ratio=True)


class RMSprop(Optimizer, torch.optim.RMSprop):  # type: ignore[misc]
    _PARAMETERS = (
        *(
            "lr",
            "alpha",
            "eps",
            "weight_decay",
            "momentum",
            "centered",
            "foreach",
            "maximize",
            "differentiable",
        ),
        *("loss_scaling", *_MOMENT_TYPES, "use_tf_variant"),
    )
    _SHARED = dict.fromkeys(_MOMENT_TYPES, torch.float32) | {
        "loss_scaling": 1.0,
        "use_tf_variant": False,
    }
