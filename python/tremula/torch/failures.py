"""Turns the engine's exceptions into the one that users catch."""

import contextlib
from collections.abc import Iterator

import tremula._engine as _engine
from tremula.errors import Error


def as_error(error: Exception) -> Error:
    """The engine ends a message with the source line, if it has one."""
    message, _, line = str(error).partition(" (at ")
    return Error(message, line.removesuffix(")") or None)


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except _engine.UserError as error:
        raise as_error(error) from None
    except _engine.InternalError as error:
        raise Error(f"The compiler failed, which is a bug in Tremula: {error}") from error
    except MemoryError:
        raise Error("The program does not fit in memory. Use a smaller micro-batch.") from None
