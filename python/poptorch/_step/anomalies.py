"""PyTorch's anomaly mode. Autograd would read each gradient, so the program checks them instead."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from poptorch._step.losses import upstream
from poptorch._step.places import Place
from tremula.torch import private
from tremula.torch.reads.sources import Variable


def _looks_for_nans(_: Any = None) -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


MODE = Place(torch.autograd, _looks_for_nans, Variable("anomaly mode"))


def _check(node: str, gradients: Sequence[torch.Tensor | None], _: Any) -> None:
    for number, gradient in enumerate(gradients):
        if gradient is not None and gradient.numel():
            message = f"Anomaly mode: '{node}' returned nan values in its output {number}."
            private.assert_async(~gradient.isnan().any(), message)


class Anomalies:
    def __init__(self, expects_overflows: bool) -> None:
        """Automatic loss scaling `expects_overflows`, and skips those updates."""
        self._expects_overflows = expects_overflows
        self._was_on = _looks_for_nans()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return torch.autograd.set_detect_anomaly(False)

    @contextlib.contextmanager
    def checking(self, loss: torch.Tensor) -> Iterator[None]:
        """Around the backward pass. `forward` itself may have turned the mode on."""
        is_on = (self._was_on or _looks_for_nans()) and not self._expects_overflows
        nodes = upstream([loss.grad_fn]) if is_on and loss.grad_fn else ()
        with contextlib.ExitStack() as hooks, self.paused():
            for node in nodes:
                hooks.enter_context(node.register_hook(functools.partial(_check, node.name())))
            yield
