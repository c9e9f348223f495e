"""Random numbers in a compiled call.

The host draws them from PyTorch's generator, from inside the program. So a call gets the numbers
that it would get in PyTorch, and leaves the generator in the same state.
"""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tremula.errors import Error
from tremula.torch.fallback import TensorSpec, tensors_in
from tremula.torch.private import pytree
from tremula.torch.tape import twister
from tremula.torch.tape.entries import (
    Entry,
    GeneratorArgument,
    Mark,
    Operation,
    Rewind,
    Scan,
    View,
    map_views,
    views_in,
)
from tremula.torch.tape.shape_rules import takes_size_from_data

_MOST_BYTES_AHEAD = 8 << 20  # numbers that are drawn early take memory until they are used
_MOST_DRAWS_AHEAD = 8
_AS_FILLS = {
    "aten.rand": torch.ops.aten.uniform_.default,
    "aten.randn": torch.ops.aten.normal_.default,
}


class Draw(NamedTuple):
    """The host's part of an operator that draws. Tensors pass in the order of their memory."""

    run: Callable[[Sequence[int], Sequence[int]], None]  # on the addresses of these two
    operands: Sequence[View]
    results: Sequence[View]
    # If it is given, the operator's result says which of the numbers are below these.
    probabilities: View | None = None
    operation: Operation | None = None  # that it was planned for


def _tensor_at(address: int, view: View) -> torch.Tensor:
    order = view.memory_order
    dense = TensorSpec(tuple(view.shape[a] for a in order), view.dtype).at(address)
    return dense.permute([order.index(a) for a in range(len(order))])


def _blank(view: View) -> torch.Tensor:
    """The strides decide which element gets which number, and which method `normal_` uses."""
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="cpu")


def _is_in_place(draw: Operation) -> bool:
    return draw.op.namespace == "aten" and draw.op.overloadpacket.__name__.endswith("_")


class _PyTorchDraw:
    def __init__(self, draw: Operation, generator: torch.Generator) -> None:
        self._op, self._line, self._written = draw.op, draw.origin.line, draw.written
        self._args, self._kwargs = pytree.tree_map_only(
            GeneratorArgument, lambda _: generator, (draw.args, dict(draw.kwargs))
        )
        self.results = [view for view in draw.results if view]
        self._is_fill, packet = _is_in_place(draw), str(draw.op.overloadpacket)
        if (fill := _AS_FILLS.get(packet.removesuffix("_like"))) and not draw.written:
            self._op, self._is_fill = fill, True
            self._args, self._kwargs = (self.results[0],), {"generator": generator}
        is_like = draw.op.namespace == "aten" and packet.endswith("_like")
        # Of this first argument, only the layout matters.
        self._unread = self._args[0] if self._is_fill or is_like else None
        self._args = self._args[bool(self._unread) :]
        given = views_in((self._args, tuple(self._kwargs.values())))
        self.operands = [view for view in given if not view.is_empty]

    def __call__(self, operands: Sequence[int], results: Sequence[int]) -> None:
        addresses = iter(operands)

        def tensor_for(view: View) -> torch.Tensor:
            if view.is_empty:
                return _blank(view)
            tensor = _tensor_at(next(addresses), view)
            return tensor.clone() if view in self._written else tensor

        args = map_views(tensor_for, self._args)
        kwargs = {name: map_views(tensor_for, x) for name, x in self._kwargs.items()}
        is_direct = self._is_fill and self.results[0].is_dense
        if unread := self._unread:
            args = (_tensor_at(results[0], unread) if is_direct else _blank(unread), *args)
        try:
            drawn = self._op(*args, **kwargs)
        except Exception as error:
            raise Error(f"{self._op} failed: {error}", self._line) from error
        if not is_direct:
            for part, view, address in zip(tensors_in(drawn), self.results, results):
                dense = part.permute(view.memory_order).contiguous()
                ctypes.memmove(address, dense.data_ptr(), dense.nbytes)


def _by_the_engine(draw: Operation, generator: torch.Generator) -> Draw | None:
    """For the simplest draws, which include dropout's."""
    name, (result, *_) = draw.op.overloadpacket.__name__.removesuffix("_"), draw.results
    is_out = draw.written and not _is_in_place(draw)
    if draw.op.namespace != "aten" or result is None or is_out:
        return None
    count = math.prod(result.shape)

    def fractions(_: Sequence[int], results: Sequence[int]) -> None:
        twister.draw_fractions(generator, results[0], count)

    def mask(_: Sequence[int], results: Sequence[int]) -> None:
        twister.draw_mask(generator, results[0], count, p)

    if name in ("rand", "rand_like") or (name == "uniform" and draw.args[1:] in ((), (0,), (0, 1))):
        return Draw(fractions, [], [result]) if result.dtype == torch.float32 else None
    if name != "bernoulli":
        return None
    p = draw.args[1] if draw.args[1:] else 0.5 if _is_in_place(draw) else draw.args[0]
    if not isinstance(p, View):
        return Draw(mask, [], [dataclasses.replace(result, dtype=torch.bool)])
    if p.dtype == torch.float64:
        return None
    return Draw(fractions, [], [dataclasses.replace(result, dtype=torch.float32)], p)


def plan(draw: Operation, generators: Sequence[torch.Generator]) -> Draw:
    assert draw.generator is not None
    generator = generators[draw.generator]
    if twister.agrees_with_pytorch() and (quick := _by_the_engine(draw, generator)):
        return quick._replace(operation=draw)
    run = _PyTorchDraw(draw, generator)
    return Draw(run, run.operands, run.results, operation=draw)


def next_draws(
    entries: Iterable[Entry], generators: Sequence[torch.Generator], is_due: bool, is_sample: bool
) -> list[Draw]:
    """The first draw if it `is_due`, and the next ones that need no operands and so can come early.

    Kernels are neither fused nor tiled across a call to the host, so fewer calls are quicker.
    In a sample of varying sizes, the choice must not depend on those, nor need one early.
    """
    draws: list[Draw] = []
    size = 0
    for entry in entries:
        if isinstance(entry, Mark | Rewind | Scan) or (is_sample and takes_size_from_data(entry)):
            break
        if isinstance(entry, Operation) and entry.generator is not None:
            draw = plan(entry, generators)
            size += sum(math.prod(view.shape) * view.dtype.itemsize for view in draw.results)
            is_early = bool(draws) or not is_due
            is_much = len(draws) >= _MOST_DRAWS_AHEAD if is_sample else size > _MOST_BYTES_AHEAD
            if is_early and (draw.operands or is_much):
                break
            draws.append(draw)
    return draws


class Draws:
    """A host function. Only its first draw may have operands."""

    name, is_fallback = "draw random numbers", False

    def __init__(self, draws: Sequence[Draw]) -> None:
        self.all = draws

    def __call__(self, operands: Sequence[int], results: Sequence[int]) -> None:
        start = 0
        for draw in self.all:
            draw.run(operands, results[start : start + len(draw.results)])
            start += len(draw.results)


class SavedState:
    name, is_fallback = "save a generator's state", False

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.state: Any = None

    def __call__(self, *_: Sequence[int]) -> None:
        self.state = self.generator.get_state()


class RestoredState:
    name, is_fallback = "restore a generator's state", False

    def __init__(self, saved: SavedState) -> None:
        self.saved = saved

    def __call__(self, *_: Sequence[int]) -> None:
        self.saved.generator.set_state(self.saved.state)
