"""What PopTorch's functions can know of the micro-batch that this thread is capturing."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from poptorch._step.losses import LossMarkers
from poptorch._step.settings import RunSettings
from tremula.torch.capture.active import active


class _Context(threading.local):
    losses: LossMarkers | None = None
    settings: RunSettings | None = None
    ask: Callable[[Callable[[], Any]], Any] | None = None
    autocasting = False

    @contextlib.contextmanager
    def set(
        self, losses: LossMarkers | None, settings: RunSettings | None, ask: Any = None
    ) -> Iterator[None]:
        outer = self.losses, self.settings, self.ask
        self.losses, self.settings, self.ask = losses, settings, ask
        try:
            yield
        finally:
            self.losses, self.settings, self.ask = outer


context = _Context()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    with context.set(None, None), active.set(None):
        yield


def is_capturing() -> bool:
    return context.losses is not None


def changing_number(question: Callable[[], Any]) -> Any:
    """Its answer, as data: the executor asks again before each micro-batch."""
    return context.ask(question) if context.ask else question()


def mark_loss(loss: torch.Tensor) -> torch.Tensor:
    return context.losses.mark(loss) if context.losses else loss


def declare_loss(loss: torch.Tensor) -> None:
    assert context.losses
    context.losses.declare(loss)
