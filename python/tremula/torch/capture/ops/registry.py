"""The table of lowerings, and what a lowering is told about its call."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from tremula.core.values import Graph, Value
from tremula.torch import private
from tremula.torch.dtypes import arithmetic_dtype, real_form
from tremula.torch.private import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])

Entry = TypeVar("Entry")

# They say nothing that the fake result does not.
_IGNORED_OPTIONS = (
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "requires_grad",
)


class Lowering(NamedTuple):
    function: Callable[..., Any]
    takes_empty: bool
    takes_complex: bool


_LOWERINGS: dict[str, Lowering] = {}
_OF_RECORDED_CALLS: dict[str, Lowering] = {}


def lowers(
    *names: str, takes_empty: bool = False, takes_complex: bool = False
) -> Callable[[Function], Function]:
    """Registers a lowering for `op`, `op.overload` or `prims::op`, and its in-place and out= forms.

    It gets a `Call` and the operator's arguments, with values for tensors. It returns a value for
    each result, which is then cast and broadcast to fit; or NotImplemented, to pass the call on to
    a decomposition or the fallback. With `takes_empty`, an empty tensor arrives as None.
    With `takes_complex`, a complex one has a last axis of two.
    """

    def register(function: Function) -> Function:
        _LOWERINGS.update(dict.fromkeys(names, Lowering(function, takes_empty, takes_complex)))
        return function

    return register


def lowers_recorded(*names: str, takes_complex: bool = False) -> Callable[[Function], Function]:
    """As `lowers`, for an operator whose shapes depend on data, and so only a real call can tell.

    The lowering states them with `assume_size`. It runs even if all results are empty, and then
    gives no values. An empty operand arrives as None.
    """

    def register(function: Function) -> Function:
        _OF_RECORDED_CALLS.update(dict.fromkeys(names, Lowering(function, True, takes_complex)))
        return function

    return register


@functools.cache
def functional_name(op: OpOverload) -> str:
    name = op.overloadpacket.__name__
    if name.startswith("__i") and private.schema(op).is_mutable:
        return "__" + name[3:]
    return name if name.endswith("__") else name.removesuffix("_")


def table_entry(table: dict[str, Entry], op: OpOverload) -> Entry | None:
    name = functional_name(op)
    if op.namespace != "aten":
        name = f"{op.namespace}::{name}"
    return table.get(f"{name}.{private.overload_name(op)}") or table.get(name)


@functools.cache
def find_lowering(op: OpOverload) -> Lowering | None:
    return table_entry(_LOWERINGS, op)


@functools.cache
def find_recorded_lowering(op: OpOverload) -> Lowering | None:
    return table_entry(_OF_RECORDED_CALLS, op)


class Typed(Protocol):
    """A fake tensor, or a view on a tape."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...


def fitted(graph: Graph, value: Value | None, result: Typed) -> Value:
    """What a lowering gave, in the result's type and shape. None stands for zeros."""
    dtype, shape = real_form(result.dtype, result.shape)
    value = graph.full((), 0, dtype) if value is None else value.to(dtype)
    if value.shape == shape:
        return value
    return value.reshape(shape) if value.size == math.prod(shape) else value.broadcast_to(shape)


@functools.cache
def _dropped_options(op: OpOverload) -> set[str]:
    return {*_IGNORED_OPTIONS, *(a.name for a in private.schema(op).arguments if a.is_out)}


class Call:
    def __init__(
        self,
        graph: Graph,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: Sequence[Typed],
        assign: Callable[[Any, Value], None],
    ) -> None:
        self.graph = graph
        self.name = functional_name(op)
        self.in_place = op.overloadpacket.__name__ != self.name
        self.args = args  # with `Typed` objects for tensors
        self.outputs = outputs
        self.assign = assign
        dropped = _dropped_options(op)
        self.options = {name: value for name, value in kwargs.items() if name not in dropped}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.outputs[0].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.outputs[0].dtype

    @property
    def promoted_dtype(self) -> torch.dtype:
        """That in which the first two arguments meet."""
        with private.unrecorded():
            a, b = (
                torch.empty([0] * len(x.shape), dtype=x.dtype, device="cpu")
                if hasattr(x, "shape")
                else x
                for x in self.args[:2]
            )
            return torch.result_type(a, b)

    def operand(self, x: Value | float, dtype: torch.dtype | None = None) -> Value:
        """A tensor or number in `dtype`, by default that of the result's arithmetic."""
        dtype = dtype or arithmetic_dtype(self.dtype)
        return x.to(dtype) if isinstance(x, Value) else self.graph.full((), x, dtype)
