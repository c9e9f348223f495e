"""Host functions whose arguments follow the sizes."""

import copy
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tremula.core.sizes.fitting import Fitter
from tremula.core.sizes.patterns import Pattern
from tremula.torch.fallback import HostOp
from tremula.torch.tape import draws


class SizedHost:
    """Its last operand has the symbols, for which it makes the function that does the work."""

    def __init__(self, model: Any, make: Callable[[tuple[int, ...]], Any], fitter: Fitter) -> None:
        self.name, self.is_fallback = model.name, model.is_fallback
        self._make, self._fitter = functools.lru_cache(maxsize=64)(make), fitter

    def __call__(self, operands: Sequence[int], results: Sequence[int]) -> None:
        symbols = (ctypes.c_int64 * len(self._fitter.symbols)).from_address(operands[-1])
        self._make(tuple(symbols))(operands[:-1], results)


def host_for(samples: Sequence[Any], fitter: Fitter, generators: Sequence[torch.Generator]) -> Any:
    """One that stands for the same host function of each sample. Raises Misfit."""
    model = samples[-1]
    pattern: Pattern[Any]
    if isinstance(model, draws.Draws):
        pattern = Pattern([[draw.operation for draw in x.all] for x in samples], fitter.fit)

        def make(symbols: tuple[int, ...]) -> Any:
            return draws.Draws([draws.plan(x, generators) for x in pattern.at(symbols)])

    elif isinstance(model, HostOp):
        pattern = Pattern([(x.args, x.kwargs, x.results) for x in samples], fitter.fit)

        def make(symbols: tuple[int, ...]) -> Any:
            function = copy.copy(model)
            function.args, function.kwargs, function.results = pattern.at(symbols)
            return function

    else:
        return model
    return SizedHost(model, make, fitter) if pattern.varies else model
