"""The log, which goes to standard error."""

import logging
import sys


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
