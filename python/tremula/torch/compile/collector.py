"""Keeps Python's garbage collector from taking a tape for long-lived data."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """A tape goes once it is compiled. Moving its many objects to the oldest generation would
    start a full collection, which takes as long as several steps where large libraries are loaded.
    """
    new, older, oldest = gc.get_threshold()
    if older == _NEVER:  # another thread is here, and will put it back
        yield
        return
    gc.set_threshold(new, _NEVER, oldest)
    try:
        yield
    finally:
        gc.set_threshold(new, older, oldest)
