"""The log, which goes to standard error."""

import logging
import sys
from collections.abc import Hashable

from tremula.errors import located


class _CurrentStderr(logging.Handler):
    """Looks the stream up each time, since notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


# Programs written for PopTorch configure the logger by this name.
logger = logging.getLogger("poptorch::python")
logger.setLevel(logging.WARNING)
logger.propagate = False
_handler = _CurrentStderr()
_handler.setFormatter(
    logging.Formatter("[%(asctime)s.%(msecs)03d] [tremula] [%(levelname)s] %(message)s", "%H:%M:%S")
)
logger.addHandler(_handler)


class WarnOnce:
    """Logs the first warning on each topic, with the user's line."""

    def __init__(self) -> None:
        self.topics: set[Hashable] = set()

    def __call__(self, topic: Hashable, message: str, line: str | None = None) -> None:
        if topic not in self.topics:
            self.topics.add(topic)
            logger.warning(located(message, line))
