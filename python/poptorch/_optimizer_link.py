"""Keeps a training model's optimizer and the device in step."""

import weakref
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from poptorch import _optimizer_bridge, _torch_state, optim
from poptorch._step.session import Session
from poptorch._step.settings import OptimizerSettings
from poptorch.enums import ConnectionType, MeanReductionStrategy
from poptorch.options import Options
from tremula.errors import Error
from tremula.torch import private


class OptimizerLink:
    optimizer: torch.optim.Optimizer
    settings: OptimizerSettings

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module, options: Options
    ) -> None:
        self._model, self._options = model, options
        self.session: Session | None = None
        self._hooks: list[RemovableHandle] = []
        self._was_loaded = False
        self.set(optimizer)

    def set(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer = _optimizer_bridge.unwrapped(optimizer)
        settings = _optimizer_bridge.read_settings(optimizer, self._model.named_parameters())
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
        if isinstance(optimizer, optim.Optimizer):
            fetch = weakref.WeakMethod(self._device_state)
            optimizer._fetch_device_state = lambda: alive() if (alive := fetch()) else None
        elif settings.traced and optimizer is not getattr(self, "optimizer", None):
            self._follow_state(optimizer)
        self.optimizer, self.settings = optimizer, settings

    def _follow_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Its `state_dict()` shows the device's state, and `load_state_dict()` sets that."""
        for hook in self._hooks:
            hook.remove()
        fetch, note = weakref.WeakMethod(self._fetch_state), weakref.WeakMethod(self._note_loading)
        self._hooks = [
            optimizer.register_state_dict_pre_hook(
                lambda _: alive() if (alive := fetch()) else None
            ),
            optimizer.register_load_state_dict_post_hook(
                lambda _: alive() if (alive := note()) else None
            ),
        ]

    def _fetch_state(self) -> None:
        if self.session and not self._was_loaded:
            with self.session.store.lock:
                _torch_state.download(self.session, self.optimizer)

    def _note_loading(self) -> None:
        self._was_loaded = True
        self.set(self.optimizer)

    def before_compiling(self) -> None:
        """Follows changes to the module. Edits to the settings still wait for `setOptimizer`."""
        now = _optimizer_bridge.read_settings(self.optimizer, self._model.named_parameters())
        if now.structure.members != self.settings.structure.members:
            self.settings = now
        _optimizer_bridge.warn_of_surprises(self.optimizer, self._model)

    def before_call(self) -> None:
        optimizer = self.optimizer
        private.mark_as_stepped(optimizer)  # the call is its step
        if self._was_loaded and self.session:
            _torch_state.upload(self.session, optimizer)
            self._was_loaded = False
        if not isinstance(optimizer, optim.Optimizer) or not optimizer.ipu_state_is_dirty:
            return
        if self.session and optimizer._device_state:
            _optimizer_bridge.upload_state(
                self.session,
                _optimizer_bridge.kind_of(optimizer),
                optimizer._device_state,
                self._options.Training.automatic_loss_scaling,
            )
            optimizer.ipu_state_is_dirty = False

    def hand_back(self) -> None:
        """The optimizer outlives the device."""
        if self.settings.traced:
            self._fetch_state()
        if isinstance(self.optimizer, optim.Optimizer) and not self.optimizer.ipu_state_is_dirty:
            self.optimizer._device_state = self._device_state()
            self.optimizer.ipu_state_is_dirty = True

    def _device_state(self) -> dict[str, Any] | None:
        if self.session is None or self._options.connection_type == ConnectionType.Never:
            return None
        with self.session.store.lock:
            return _optimizer_bridge.download_state(self.session, self.settings)
