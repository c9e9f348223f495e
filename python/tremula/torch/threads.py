"""PyTorch's OpenMP threads, which a compiled call borrows in place of the engine's own."""

import ctypes

import torch

import tremula._engine as _engine
from tremula.torch import private


def _address_of(name: str) -> int:
    function = getattr(private.native_library(), name, None)
    return (ctypes.cast(function, ctypes.c_void_p).value or 0) if function else 0


# Zeros, if PyTorch was built without OpenMP.
OPEN_MP = _address_of("GOMP_parallel"), _address_of("omp_get_thread_num")


def borrowable() -> int:
    """How many there are. In a forked child OpenMP would wait for its parent's for ever."""
    return 0 if _engine.is_forked() else torch.get_num_threads()
