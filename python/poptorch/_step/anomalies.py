"""PyTorch's anomaly mode. Autograd would read each gradient, so the program checks them instead."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from poptorch._step.losses import upstream
from poptorch._step.places import Place
from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.reads.sources import Variable


def _looks_for_nans(_: Any = None) -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


MODE = Place(torch.autograd, _looks_for_nans, Variable("anomaly mode"))


class Anomalies:
    def __init__(self, expects_overflows: bool) -> None:
        """Automatic loss scaling `expects_overflows`, and skips those updates."""
        self._expects_overflows = expects_overflows
        self._was_on = _looks_for_nans()
        self._suspects: list[tuple[torch.Tensor, str]] = []  # whether each has a NaN, in order

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return torch.autograd.set_detect_anomaly(False)

    def _note(self, node: str, gradients: Sequence[torch.Tensor | None], _: Any) -> None:
        line = active.require_tracer().origins.current().line
        for number, gradient in enumerate(gradients):
            if gradient is not None and gradient.numel():
                source = f"'{node}', the backward of {line or 'a library call'},"
                message = f"Anomaly mode: {source} returned nan values in its output {number}."
                self._suspects.append((gradient.isnan().any(), message))

    @contextlib.contextmanager
    def checking(self, loss: torch.Tensor, found: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Around the backward pass, which puts the weights' gradients into `found`.

        A NaN that is masked before it reaches one is no error: an IPU made no check, and its
        programs mask the gradients of their padding.
        """
        is_on = self._was_on or _looks_for_nans()  # `forward` itself may have turned it on
        root = loss.grad_fn if is_on and not self._expects_overflows else None
        with contextlib.ExitStack() as hooks, self.paused():
            for node in upstream([root]) if root else ():
                hooks.enter_context(node.register_hook(functools.partial(self._note, node.name())))
            yield
        if self._suspects and found:
            does_harm = torch.stack([x.isnan().any() for x in found.values()]).any()
            for has_nan, message in self._suspects:
                private.assert_async(~(has_nan & does_harm), message)
        self._suspects = []
