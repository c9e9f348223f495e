"""The error classes, under the module name that programs import them from."""

from poptorch._step.context import is_capturing
from tremula.errors import Error

__all__ = ["Error", "RecoverableError", "UnrecoverableError"]


class RecoverableError(Error):
    """A device fault that a reset would cure. Programs catch it; Tremula has no such faults."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A device fault with no cure. Programs catch it; Tremula has no such faults."""


def isCompilingWithDispatcher() -> bool:
    return is_capturing()
