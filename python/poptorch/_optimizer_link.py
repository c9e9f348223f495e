"""Keeps a training model's optimizer and the device in step."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from poptorch import _host_step, _optimizer_bridge
from poptorch._moment_link import MomentLink
from poptorch._step.settings import OptimizerSettings
from poptorch.enums import ConnectionType, MeanReductionStrategy
from poptorch.options import Options
from tremula.errors import Error, strict
from tremula.log import WarnOnce
from tremula.torch import private
from tremula.torch.state.module_copy import named_tensors, overlapping


def _plain(setting: Any) -> Any:
    """A copy that later writes to the setting leave alone."""
    if isinstance(setting, torch.Tensor | np.ndarray):
        return setting.tolist()
    return list(map(_plain, setting)) if isinstance(setting, tuple | list) else setting


def _outline(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Quick to make, and different after any edit to the settings."""
    values: list[Any] = [private.own_attributes(optimizer)]
    for group in optimizer.param_groups:
        values += [x if type(x) is float else _plain(x) for k, x in group.items() if k != "params"]
    return values + [_plain(getattr(optimizer, name)) for name in getattr(optimizer, "_SHARED", ())]


def _members(optimizer: torch.optim.Optimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _scalings(settings: OptimizerSettings) -> list[float]:
    return [values["velocity_scaling"] for values in settings.values]


class OptimizerLink(MomentLink):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: torch.nn.Module,
        options: Options,
        warn: WarnOnce,
    ) -> None:
        super().__init__(options.connection_type == ConnectionType.Never)
        self._model, self._options, self._warn = model, options, warn
        self._hooks: list[RemovableHandle] = []
        self._stepwise_calls = 0  # that are under way
        self._has_ties = False
        self.set(optimizer)

    def _current_weights(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        """On an IPU, one that has replaced a weight of the optimizer's takes that one's place."""
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        with private.without_function_hooks():
            weights: dict[str, torch.Tensor] = dict(self._model.named_parameters())
            spare = held - {id(weight) for weight in weights.values()}
            for name, old in self.weights.items() if spare and strict() else ():
                new = weights.get(name, old)
                if id(old) in spare and id(new) not in held and new.shape == old.shape:
                    weights[name] = old
        return weights

    def set(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer = _optimizer_bridge.unwrapped(optimizer)
        self._set(optimizer, self._current_weights(optimizer))

    def _read(
        self, optimizer: torch.optim.Optimizer, weights: dict[str, torch.Tensor]
    ) -> OptimizerSettings:
        _optimizer_bridge.kind_of(optimizer)  # which refuses what is no optimizer
        on_host = self._steps_on_host(optimizer)
        if on_host:
            _host_step.check(optimizer)
        return _optimizer_bridge.read_settings(optimizer, weights.items(), on_host)

    def _set(self, optimizer: torch.optim.Optimizer, weights: dict[str, torch.Tensor]) -> None:
        is_new = optimizer is not getattr(self, "optimizer", None)
        settings = self._read(optimizer, weights)
        is_combined = getattr(optimizer, "use_combined_accum", False)
        if settings.structure.accumulator_type == torch.float16 and not is_combined:
            # Only shown: sums are float32 here, so the strategy changes nothing.
            self._options.Training._values["meanAccumulationAndReplicationReductionStrategy"] = (
                MeanReductionStrategy.Running
            )
        if self.session:
            was, now = self.settings.structure.state_layout, settings.structure.state_layout
            if was != now:
                raise Error(
                    f"The optimizer cannot change from {was} to {now} once compiled. Call "
                    "destroy() first."
                )
            self.session.set_optimizer(settings)
        if is_new:
            if self.session and self.settings.structure.steps_on_host and not optimizer.state:
                self._pass_moments_to(optimizer)
            self.take(optimizer)
            self._load_unrounded(optimizer)
        if self.session and is_combined and _scalings(settings) != _scalings(self.settings):
            self.fetch()  # the velocities return with their new scaling
        # Until the device starts over, its moments are under the old names.
        self.weights = (
            weights if not self.session or weights.keys() == self.weights.keys() else self.weights
        )
        self.settings, self._outline = settings, _outline(optimizer)
        self._members = _members(optimizer)

    def _pass_moments_to(self, successor: torch.optim.Optimizer) -> None:
        """After steps on the host, the device lacks them."""
        for group in successor.param_groups:
            for weight in group["params"]:
                if state := self.optimizer.state.get(weight):
                    successor.state[weight] = copy.deepcopy(state)

    def _load_unrounded(self, optimizer: torch.optim.Optimizer) -> None:
        for hook in self._hooks:
            hook.remove()
        loading: dict[str, Any] = {}

        def after_loading(loaded: torch.optim.Optimizer) -> None:
            restore_precision(loaded, loading)
            loading.clear()

        self._hooks = [
            optimizer.register_load_state_dict_pre_hook(lambda _, state: loading.update(state)),
            optimizer.register_load_state_dict_post_hook(after_loading),
        ]

    def steps_on_host(self) -> bool:
        return self._steps_on_host(self.optimizer)

    def _steps_on_host(self, optimizer: torch.optim.Optimizer) -> bool:
        return bool(self._stepwise_calls) or self._has_ties or _host_step.is_needed(optimizer)

    def follow_ties(self) -> None:
        """Weights in the same memory get their updates in turn, which only the host can do."""
        tensors = named_tensors(self._model)
        tied = (tensors[name] for pair in overlapping(tensors) for name in pair)
        has_ties = any(x.requires_grad for x in tied) and not strict()
        if has_ties != self._has_ties:
            self._has_ties = has_ties
            self.set(self.optimizer)

    @contextlib.contextmanager
    def staying_on_host(self) -> Iterator[None]:
        """A call ends as it began, even if a hook removes itself."""
        self._stepwise_calls += 1
        try:
            yield
        finally:
            self._stepwise_calls -= 1

    def follow(self) -> None:
        """Takes what was done to the optimizer. An IPU noticed only `load_state_dict`."""
        optimizer = self.optimizer
        if self.notice_loading():
            self.set(optimizer)
        elif _members(optimizer) != self._members:
            if not strict():
                self.fetch()  # so that the moments stay with their tensors, not their names
                self.set(optimizer)
        elif self.steps_on_host() != self.settings.structure.steps_on_host or (
            _outline(optimizer) != self._outline and not strict()
        ):
            self._set(optimizer, self.weights)

    def follow_replaced_weights(self) -> None:
        """One that the optimizer holds in place of another starts with its own moments."""
        self.fetch()
        self.weights = self._current_weights(self.optimizer)
        if not strict():
            self.set(self.optimizer)

    def before_compiling(self) -> None:
        """Follows changes to the module."""
        self.rename(self._current_weights(self.optimizer))
        self.follow_ties()
        now = self._read(self.optimizer, self.weights)
        if not strict() or now.structure.members != self.settings.structure.members:
            self.set(self.optimizer)
        with private.without_function_hooks():
            _optimizer_bridge.warn_of_surprises(self.optimizer, self.weights, self._warn)

    def before_call(self) -> None:
        private.mark_as_stepped(self.optimizer)  # the call is its step
        if not self.settings.structure.steps_on_host:
            return self.push()
        if getattr(self.optimizer, "ipu_state_is_dirty", False):
            self.push()  # the device converts a checkpoint's moments
        self.fetch()


def restore_precision(optimizer: torch.optim.Optimizer, loaded: dict[str, Any]) -> None:
    """PyTorch has rounded the moments to their parameters' type, in which small ones vanish."""
    numbers = itertools.chain(*(group["params"] for group in loaded["param_groups"]))
    weights = itertools.chain(*(group["params"] for group in optimizer.param_groups))
    for number, weight in zip(numbers, weights):
        if number in loaded["state"] and weight.dtype.itemsize == 2:
            optimizer.state[weight].update(loaded["state"][number])
