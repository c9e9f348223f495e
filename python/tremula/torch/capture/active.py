"""The capture that this thread is making, if any."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tremula.torch.capture.losses import LossMarkers
    from tremula.torch.capture.tracer import Tracer
    from tremula.torch.settings import RunSettings


class _Active(threading.local):
    tracer: "Tracer | None" = None
    losses: "LossMarkers | None" = None
    settings: "RunSettings | None" = None
    autocasting = False

    @contextlib.contextmanager
    def set(
        self, tracer: "Tracer | None", losses: "LossMarkers | None", settings: "RunSettings | None"
    ) -> Iterator[None]:
        outer = self.tracer, self.losses, self.settings
        self.tracer, self.losses, self.settings = tracer, losses, settings
        try:
            yield
        finally:
            self.tracer, self.losses, self.settings = outer

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        return self.set(None, None, None)

    def require_tracer(self) -> "Tracer":
        assert self.tracer, "only for use while a model is being compiled"
        return self.tracer


active = _Active()
