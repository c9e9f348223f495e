"""Annotations that steered Graphcore's compiler. They are checked, and change no result."""

import threading
from typing import Any

import torch

from poptorch._checks import expect
from poptorch._placement import active
from poptorch.enums import (
    MatMulSerializationMode,
    MultiConvPartialsType,
    MultiConvPlanType,
    OverlapMode,
)
from tremula.errors import Error, located, strict
from tremula.torch.capture.active import active as capture
from tremula.torch.fallback import tensors_in


def _expect_tensors(function: str, *values: Any) -> None:
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise Error(f"{function} takes tensors, not a {type(value).__name__}.")


def nop(tensor: torch.Tensor) -> torch.Tensor:
    _expect_tensors("nop", tensor)
    return tensor


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    _expect_tensors("set_available_memory", tensor)
    return tensor


def serializedMatMul(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> torch.Tensor:
    expect(
        isinstance(mode, MatMulSerializationMode),
        "The mode must be a poptorch.MatMulSerializationMode.",
    )
    return torch.matmul(lhs, rhs)


def _overlapped(tensors: Any, mode: OverlapMode) -> Any:
    if not isinstance(mode, OverlapMode) or not tensors_in(tensors):
        raise Error("Overlap is set on tensors, with a poptorch.OverlapMode.")
    if active.placement and strict() and mode != OverlapMode.NoOverlap:
        active.placement.check_overlap()
    return tensors


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    return _overlapped(input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    return _overlapped(output_tensors, mode)


class _Scope:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


class NameScope(_Scope):
    def __init__(self, name: str) -> None:
        expect(isinstance(name, str), "A NameScope's name must be a string.")
        self.name = name


# Programs also call these operators, which PopTorch registered.
_operators = torch.library.Library("poptorch", "DEF")
for _schema in ("push_name_scope(str name) -> ()", "pop_name_scope() -> ()"):
    _operators.impl(_operators.define(_schema), lambda *_: None, "CompositeImplicitAutograd")
_operators.impl(
    _operators.define("internal_cast(Tensor x, str dtype) -> Tensor"),
    lambda x, dtype: x.to({"FLOAT": torch.float32, "FLOAT16": torch.float16}[dtype], copy=True),
    "CompositeImplicitAutograd",
)


class Attribute(_Scope):
    def __init__(self, **kwargs: dict[str, str]) -> None:
        self.attributes = kwargs


class MultiConv(_Scope):
    """Convolutions that an IPU would have run side by side."""

    _open = threading.local()

    def __enter__(self) -> None:
        if getattr(self._open, "scope", None):
            raise Error("A MultiConv cannot be inside another. Close the outer one first.")
        self._open.scope = self
        self._convolutions = capture.tracer.calls["convolution"] if capture.tracer else 0

    def __exit__(self, *error: object) -> None:
        self._open.scope = None
        if (
            capture.tracer
            and not error[0]
            and capture.tracer.calls["convolution"] == self._convolutions
        ):
            raise Error("This MultiConv holds no convolution. Remove it.")

    def _accept(self, value: Any, fits: Any, what: str) -> "MultiConv":
        if not all(map(fits, value if isinstance(value, list | tuple) else [value])):
            raise ValueError(located(f"This setting of a MultiConv takes {what}, not {value!r}."))
        return self

    def availableMemoryProportions(self, value: Any) -> "MultiConv":
        return self._accept(value, lambda x: isinstance(x, int | float), "numbers")

    cycleBackOff = perConvReservedTiles = enableConvDithering = availableMemoryProportions

    def partialsTypes(self, value: Any) -> "MultiConv":
        return self._accept(
            value,
            lambda x: x in (torch.half, torch.float, *MultiConvPartialsType),
            "torch.half or torch.float",
        )

    def planType(self, value: MultiConvPlanType) -> "MultiConv":
        expect(
            isinstance(value, MultiConvPlanType),
            f"Use a poptorch.MultiConvPlanType, not {value!r}.",
        )
        return self
