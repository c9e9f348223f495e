"""What keeps threads and forks from meeting a half-changed state. Take the locks in this order:
`compiling`, a store's own, `copying`."""

import os
import threading
import weakref
from typing import Any

from tremula.errors import Error

compiling = threading.RLock()  # a capture changes the module, and PyTorch's global settings
copying = threading.RLock()  # several stores may share one module's tensors
_holders: weakref.WeakSet[Any] = weakref.WeakSet()


class _LostInFork:
    def __enter__(self) -> None:
        raise Error(
            "This process was forked while another thread was using the model, so its copy may be "
            "half updated. Fork between calls, or wrap the model anew."
        )

    def __exit__(self, *_: object) -> None: ...


def lock_for(holder: Any) -> Any:
    """To be kept as `holder.lock`, which a fork replaces if its owner is left behind."""
    _holders.add(holder)
    return threading.RLock()


def _after_fork_in_child() -> None:
    global copying
    compiling.release()
    copying = threading.RLock()
    for holder in _holders:
        if not isinstance(holder.lock, _LostInFork) and holder.lock.acquire(blocking=False):
            holder.lock.release()
        else:
            holder.lock = _LostInFork()


os.register_at_fork(
    before=compiling.acquire, after_in_parent=compiling.release, after_in_child=_after_fork_in_child
)
