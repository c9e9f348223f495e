"""The capture that this thread is making, if any."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tremula.torch.losses import LossMarkers
    from tremula.torch.tracer import Tracer


class _Active(threading.local):
    tracer: "Tracer | None" = None
    losses: "LossMarkers | None" = None

    def require_tracer(self) -> "Tracer":
        assert self.tracer, "only for use while a model is being compiled"
        return self.tracer


active = _Active()
