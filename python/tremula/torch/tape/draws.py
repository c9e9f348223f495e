"""Random numbers in a compiled call.

PyTorch's own generator makes them, from inside the program, so that seeds, `generator=` and saved
states work as they do without Tremula. It is slow, so for a large tensor it draws just a key.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

from tremula.torch.capture.ops.registry import functional_name
from tremula.torch.private import pytree
from tremula.torch.tape.entries import GeneratorArgument, Operation, View, map_views

_MOST_DRAWN_BY_PYTORCH = 4096  # elements, at 5 to 10 ns each
_FROM_A_KEY = (
    "bernoulli",
    "normal",
    "uniform",
    "rand",
    "randn",
    "rand_like",
    "randn_like",
    "native_dropout",
)


def needs_only_a_key(draw: Operation) -> bool:
    result = draw.results[0]
    assert result
    is_large = math.prod(result.shape) > _MOST_DRAWN_BY_PYTORCH
    return is_large and result.dtype != torch.float64 and functional_name(draw.op) in _FROM_A_KEY


def _dense_like(view: View) -> torch.Tensor:
    """The order in memory decides which element gets which number."""
    order = view.memory_order
    dense = torch.empty([view.shape[a] for a in order], dtype=view.dtype)
    return dense.permute([order.index(a) for a in range(len(order))])


class Draw:
    """A host function. Its operands and results are in the order of their memory."""

    is_fallback = False

    def __init__(self, draw: Operation, generator: torch.Generator) -> None:
        self.name, self._op = str(draw.op), draw.op
        args, kwargs = map_views(_dense_like, (draw.args, draw.kwargs))
        self._args, self._kwargs = pytree.tree_map_only(
            GeneratorArgument, lambda _: generator, (args, dict(kwargs))
        )
        tensors = (x for x in pytree.tree_leaves((self._args, self._kwargs)) if torch.is_tensor(x))
        self._operands = [(x.data_ptr(), x.nbytes) for x in tensors if x.numel()]
        self._orders = [x.memory_order for x in draw.results if x]

    def __call__(self, operands: Sequence[int], results: Sequence[int]) -> None:
        for (own, size), given in zip(self._operands, operands):
            ctypes.memmove(own, given, size)
        drawn = self._op(*self._args, **self._kwargs)
        parts = drawn if isinstance(drawn, tuple) else (drawn,)
        for part, order, address in zip(parts, self._orders, results):
            dense = part.permute(order).contiguous()
            ctypes.memmove(address, dense.data_ptr(), dense.nbytes)


class DrawKey:
    name, is_fallback = "draw a key", False

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._key = generator, torch.empty((), dtype=torch.int64)

    def __call__(self, _: Sequence[int], results: Sequence[int]) -> None:
        ctypes.memmove(results[0], self._key.random_(generator=self._generator).data_ptr(), 8)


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
        self._saved = saved

    def __call__(self, *_: Sequence[int]) -> None:
        self._saved.generator.set_state(self._saved.state)
