"""PopTorch's log levels."""

import logging
import os

from tremula.log import logger

__all__ = ["logger", "setLogLevel"]

_BY_NUMBER = {0: "TRACE", 1: "DEBUG", 2: "INFO", 3: "WARN", 4: "ERR", 6: "OFF"}
_LEVELS = dict.fromkeys(("TRACE", "TRACE_ALL", "DEBUG", "DEBUG_IR"), logging.DEBUG) | {
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL + 1,
}


def setLogLevel(level: str | int) -> None:
    """Takes TRACE, DEBUG, INFO, WARN, ERR or OFF, by name or as 0 to 4 and 6."""
    name = _BY_NUMBER.get(level) if isinstance(level, int) else level
    if name not in _LEVELS:
        raise ValueError(
            f"{level!r} is not a log level. Use one of {', '.join(_BY_NUMBER.values())}."
        )
    logger.setLevel(_LEVELS[name])


setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")


def setPopartLogLevel(level: str | int) -> None:
    """There is no separate back-end log."""
