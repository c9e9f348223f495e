"""Why a call cannot be compiled."""

import contextlib
from collections.abc import Iterator

from tremula.errors import Error

MOVE_IT_OUT = "Do that outside the function."


class Refusal(Error):
    """The message names the cause and the way out."""


def bug_report(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "Its objects or its calls are nested too deeply. Flatten them."
    return f"Compiling it failed, which is a bug in Tremula: {error!r}."


class Refusals:
    """Keeps the first, so that the call that is being recorded can go on undisturbed."""

    def __init__(self) -> None:
        self.first: Refusal | None = None

    @contextlib.contextmanager
    def catching(self, line: str | None = None) -> Iterator[None]:
        """Around Tremula's own work. Not even a bug in that may reach the user's call."""
        try:
            yield
        except Refusal as refusal:
            self.add(refusal.message, line)
        except Exception as error:
            self.add(bug_report(error), line)

    def add(self, message: str, line: str | None = None) -> None:
        if self.first is None:
            self.first = Refusal(message, line)
