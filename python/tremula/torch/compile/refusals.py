"""Why a call cannot be compiled."""

from tremula.errors import Error

MOVE_IT_OUT = "Do that outside the function."


class Refusal(Error):
    """The message names the cause and the way out."""


class Refusals:
    """Keeps the first, so that the call that is being recorded can go on undisturbed."""

    def __init__(self) -> None:
        self.first: Refusal | None = None

    def add(self, message: str, line: str | None = None) -> None:
        if self.first is None:
            self.first = Refusal(message, line)
