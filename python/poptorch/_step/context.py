"""What PopTorch's functions can know of the micro-batch that this thread is capturing."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from poptorch._step.losses import LossMarkers
from poptorch._step.settings import RunSettings
from tremula.torch.capture.active import active


class _Context(threading.local):
    losses: LossMarkers | None = None
    settings: RunSettings | None = None
    autocasting = False

    @contextlib.contextmanager
    def set(self, losses: LossMarkers | None, settings: RunSettings | None) -> Iterator[None]:
        outer = self.losses, self.settings
        self.losses, self.settings = losses, settings
        try:
            yield
        finally:
            self.losses, self.settings = outer


context = _Context()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    with context.set(None, None), active.set(None):
        yield


def is_capturing() -> bool:
    return context.losses is not None


def mark_loss(loss: torch.Tensor) -> torch.Tensor:
    return context.losses.mark(loss) if context.losses else loss


def declare_loss(loss: torch.Tensor) -> None:
    assert context.losses
    context.losses.declare(loss)
