"""PyTorch's element types in the engine."""

import math
from collections.abc import Callable, Sequence

import torch

import tremula._engine as _engine
from tremula.core.values import Graph, Value, where
from tremula.errors import Error

DTYPES = {
    torch.bool: _engine.DType.bool,
    torch.uint8: _engine.DType.u8,
    torch.int8: _engine.DType.i8,
    torch.int16: _engine.DType.i16,
    torch.int32: _engine.DType.i32,
    torch.int64: _engine.DType.i64,
    torch.float16: _engine.DType.f16,
    torch.bfloat16: _engine.DType.bf16,
    torch.float32: _engine.DType.f32,
    torch.float64: _engine.DType.f64,
}
TORCH_DTYPES = {engine: dtype for dtype, engine in DTYPES.items()}
HALVES = (torch.float16, torch.bfloat16)


def engine_dtype(dtype: torch.dtype) -> _engine.DType:
    if dtype not in DTYPES:
        raise Error(f"Tensors of {dtype} are not supported. Convert this one to another type.")
    return DTYPES[dtype]


def as_real(x: torch.Tensor) -> torch.Tensor:
    """The engine holds a complex tensor as a real one with a last axis of two."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def real_form(dtype: torch.dtype, shape: Sequence[int]) -> tuple[torch.dtype, tuple[int, ...]]:
    return (dtype.to_real(), (*shape, 2)) if dtype.is_complex else (dtype, tuple(shape))


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def lowest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return False if dtype == torch.bool else torch.iinfo(dtype).min


def saturated(x: Value, dtype: torch.dtype) -> Value:
    """Before `x` is converted to float16, this limits it to that range. An infinity stays one."""
    if dtype != torch.float16 or (x.dtype.itemsize <= 2 and x.dtype != torch.bfloat16):
        return x
    largest = torch.finfo(dtype).max
    if not x.dtype.is_floating_point:
        return x.at_least(-int(largest)).at_most(int(largest))
    # The step builder knows this form, and sums weights' gradients as they were before it.
    x = x.widened()
    return where(x.map("abs").eq(math.inf), x, x.at_least(-largest).at_most(largest))


class TorchGraph(Graph):
    """The program of one micro-batch."""

    # Whether float16 arithmetic now stops at the largest finite number, as on an IPU.
    saturates: Callable[[], bool] = staticmethod(lambda: False)
    # Whether every float16 result now does, as a gradient does under a fixed loss scale.
    saturates_everything: Callable[[], bool] = staticmethod(lambda: False)

    def before_conversion(self, x: Value, dtype: torch.dtype) -> Value:
        return saturated(x, dtype) if dtype == torch.float16 and self.saturates_everything() else x

    def engine_dtype(self, dtype: torch.dtype) -> _engine.DType:
        return engine_dtype(dtype)

    def dtype(self, engine_dtype: _engine.DType) -> torch.dtype:
        return TORCH_DTYPES[engine_dtype]
