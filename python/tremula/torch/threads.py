"""PyTorch's OpenMP threads, which a compiled call borrows in place of the engine's own."""

import ctypes
import os

import torch

from tremula.torch import private


def _address_of(name: str) -> int:
    function = getattr(private.native_library(), name, None)
    return (ctypes.cast(function, ctypes.c_void_p).value or 0) if function else 0


# Zeros, if PyTorch was built without OpenMP.
OPEN_MP = _address_of("GOMP_parallel"), _address_of("omp_get_thread_num")
_is_forked = False


def borrowable() -> int:
    """How many there are. In a forked child OpenMP would wait for its parent's for ever."""
    return 0 if _is_forked else torch.get_num_threads()


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)
