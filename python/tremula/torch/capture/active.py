"""The capture that this thread is making, if any."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a recording does without the tracer
    from tremula.torch.capture.fakes import Capture


class _Active(threading.local):
    tracer: Capture | None = None
    # Runs a `scan` of real tensors, in a call that is being recorded.
    recorded_scan: Callable[..., Any] | None = None

    @contextlib.contextmanager
    def set(self, tracer: Capture | None) -> Iterator[None]:
        outer, self.tracer = self.tracer, tracer
        try:
            yield
        finally:
            self.tracer = outer

    def require_tracer(self) -> Capture:
        assert self.tracer, "only for use while a model is being compiled"
        return self.tracer


active = _Active()
