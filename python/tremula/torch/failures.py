"""Turns the engine's exceptions into the one that users catch."""

import contextlib
from collections.abc import Iterator

import tremula._engine as _engine
from tremula.errors import Error


def as_error(error: _engine.UserError | Error) -> Error:
    """If it has no location, the result points at the user's current line."""
    return Error(error.message, error.location or None)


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
