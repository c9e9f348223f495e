"""NumPy's view of any array that speaks DLPack."""

import ctypes
import math
from typing import Any

import ml_dtypes
import numpy as np

import tremula._engine as _engine

_SPELLINGS = {"bool": "?", "u8": "u1", "bf16": ml_dtypes.bfloat16}


def numpy_dtype(dtype: _engine.DType) -> np.dtype[Any]:
    name = dtype.name
    return np.dtype(_SPELLINGS.get(name) or f"{name[0]}{int(name[1:]) // 8}")


def view(array: Any) -> np.ndarray:
    """It is valid for as long as the array lives. NumPy's own way in lacks bfloat16."""
    kind, address = _engine.describe(array)
    dtype = numpy_dtype(kind.dtype)
    memory = (ctypes.c_byte * (math.prod(kind.shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(kind.shape)
