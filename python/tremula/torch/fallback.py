"""Runs an operator that has no lowering in PyTorch, from inside the program."""

import ctypes
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tremula.errors import Error, located
from tremula.log import logger
from tremula.torch import private
from tremula.torch.dtypes import HALVES
from tremula.torch.private import OpOverload, pytree


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorSpec":
        return TensorSpec(tuple(tensor.shape), tensor.dtype)

    def at(self, address: int) -> torch.Tensor:
        memory = (ctypes.c_byte * (math.prod(self.shape) * self.dtype.itemsize)).from_address(
            address
        )
        return torch.frombuffer(memory, dtype=self.dtype).view(self.shape)


def tensors_in(structure: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def written_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    given = dict(zip((a.name for a in private.schema(op).arguments), args)) | kwargs
    names = [a.name for a in private.schema(op).arguments if a.alias_info and a.alias_info.is_write]
    return tensors_in([given.get(name) for name in names])


def warn_of_fallback(name: str, line: str | None, earlier: Sequence[Any]) -> None:
    """Once for each operator of a program, whose `earlier` host functions are given."""
    if all(function.name != name for function in earlier):
        message = f"{name} has no native lowering, so PyTorch runs it, more slowly."
        logger.warning(located(message, line))


class ExtensionCall:
    """An operator whose C++ reads its tensors' memory, and has its own way back for gradients."""

    GRADIENT = " (gradient)"

    def __init__(self, name: str) -> None:
        """`name` is `namespace.operator`, and may end in GRADIENT."""
        self.name = name
        self._operator = operator.attrgetter(name.removesuffix(self.GRADIENT))(torch.ops)

    def __call__(self, args: Any, kwargs: Any, wanted: Any = (), gradients: Any = ()) -> Any:
        """For the gradient, `wanted` numbers tensors among the arguments."""
        tensors = tensors_in((args, kwargs))
        if not self.name.endswith(self.GRADIENT):
            before = [x.clone() for x in tensors]
            results = tensors_in(self._operator(*args, **kwargs))
            if not all(map(_same_bits, tensors, before)):
                raise RuntimeError("it writes to an argument. Use its form that returns a result")
            return results
        with torch.enable_grad():
            inputs = [tensors[n].requires_grad_() for n in wanted]
            results = tensors_in(self._operator(*args, **kwargs))
            pairs = [(y, g.to(y.dtype)) for y, g in zip(results, gradients) if y.requires_grad]
            outputs, seeds = zip(*pairs)
            return torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))


class HostOp:
    """A call from the program into Python.

    Its operands are the non-empty tensor arguments. Its results are the non-empty tensors that the
    function returns, then those that an operator writes to.
    """

    def __init__(
        self, name: str, function: Any, args: Any, kwargs: Any, results: Any, line: str
    ) -> None:
        self.name, self.function, self.line = name, function, line
        self.args, self.kwargs, self.results = pytree.tree_map_only(
            torch.Tensor, TensorSpec.of, (list(args), kwargs, results)
        )
        self.is_fallback = isinstance(function, OpOverload | ExtensionCall)
        self.is_users = name.startswith("poptorch.CPU")

    def __call__(self, operands: list[int], results: list[int]) -> None:
        addresses = iter(operands)

        def argument(spec: TensorSpec) -> torch.Tensor:
            # Many operators lack half kernels.
            dtype = torch.float32 if spec.dtype in HALVES and not self.is_users else spec.dtype
            if 0 in spec.shape:
                return torch.empty(spec.shape, dtype=dtype, device="cpu")
            # A copy, since the function may keep or change it.
            return spec.at(next(addresses)).to(dtype, copy=True)

        args, kwargs = pytree.tree_map_only(TensorSpec, argument, (self.args, self.kwargs))
        try:
            with torch.no_grad():
                returned = pytree.tree_leaves(self.function(*args, **kwargs))
        except Exception as error:
            raise Error(f"{self.name} failed: {error}", self.line) from error
        if isinstance(self.function, OpOverload):
            returned += written_arguments(self.function, args, kwargs)
        elif self.is_users and [getattr(x, "shape", None) for x in returned] != [
            x.shape for x in self.results
        ]:
            shapes = [list(x.shape) for x in self.results]
            raise Error(
                f"{self.name} must return the shapes {shapes} each time, as it did for zeros.",
                self.line,
            )
        targets = iter(results)
        for spec, tensor in zip(self.results, returned):
            if spec is None or 0 in spec.shape:
                continue
            target = spec.at(next(targets))
            if tensor is None:  # a gradient that was not asked for
                target.zero_()
            elif tensor.shape != target.shape:
                raise Error(
                    f"{self.name} gave the shape {list(tensor.shape)}, but was compiled to give "
                    f"{list(spec.shape)}. Its shapes must not depend on the data, and must be "
                    "those that its fake implementation gives.",
                    self.line,
                )
            else:
                target.copy_(tensor)
