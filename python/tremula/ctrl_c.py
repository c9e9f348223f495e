"""Ctrl-C, where Python's own handling of it does not suit."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import tremula._engine as _engine


def watch() -> Callable[[], bool]:
    """Tells any thread whether a KeyboardInterrupt has been due since now."""
    before = _engine.ctrl_c_presses()
    return lambda: (
        _engine.ctrl_c_presses() != before
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """The first press takes effect after the block, and a second at once."""
    handler, pressed = signal.getsignal(signal.SIGINT), False
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
