"""Finds an export's inputs among the arguments, and gives the call copies of them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tremula.torch import private, structures
from tremula.torch.reads.guards import MISSING

# An object that holds one of these is a trainer and not a batch, so its tensors are variables.
_STATE = torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler


def _is_state(value: Any) -> bool:
    return isinstance(value, _STATE)


def _is_leaf(value: Any) -> bool:
    return torch.is_tensor(value) or _is_state(value)


def _is_input(value: Any) -> bool:
    is_data = torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter)
    return is_data and value.layout == torch.strided and value.numel() > 0


def _by_name(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    plain = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        return inspect.signature(plain).bind(*args, **kwargs).arguments
    except (ValueError, TypeError):  # it has no signature, or the call will say what is wrong
        return {"args": args, **kwargs}


class Arguments:
    """Each input is a dense copy, so that it overlaps nothing, as none will in a later call."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        replacements: Mapping[int, torch.Tensor] = {},
    ) -> None:
        """`replacements` has other values for some inputs, by their ids."""
        self._replacements = replacements
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}  # by the copy's id
        self._records: list[tuple[Any, Any, dict[str, Any]]] = []
        self.args = tuple(map(self._with_copies, args))
        self.kwargs = {key: self._with_copies(x) for key, x in kwargs.items()}
        by_name = _by_name(function, self.args, self.kwargs)
        self.names = list(by_name)
        self.inputs: list[tuple[str, torch.Tensor]] = [
            (path, leaf)
            for name, value in by_name.items()
            for path, leaf in structures.named_leaves(value, name, _is_leaf)
            if id(leaf) in self._tensors
        ]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_input(tensor):
            return tensor
        values = self._replacements.get(id(tensor), tensor)
        copy = values.detach().clone(memory_format=torch.contiguous_format)
        copy.requires_grad_(tensor.requires_grad)
        self._tensors[id(copy)] = tensor, copy, private.version(copy)
        return copy

    def _with_copies(self, value: Any) -> Any:
        leaves = [leaf for _, leaf in structures.named_leaves(value, "", _is_leaf)]
        if not any(map(_is_input, leaves)):
            return value
        if any(map(_is_state, leaves)):  # a dict or a tuple may hold a batch beside a model
            return private.pytree.tree_map(
                lambda item: item if item is value else self._with_copies(item),
                value,
                is_leaf=lambda item: item is not value,
            )
        copy = structures.rebuild(value, map(self._copy, structures.tensors_of(value)))
        for record, twin in zip(structures.records_of(value), structures.records_of(copy)):
            self._records.append((record, twin, dict(getattr(twin, "__dict__", {}))))
        return copy

    def write_back(self) -> None:
        """The call is a real one, so what it wrote to a copy must reach the user's own object."""
        for tensor, copy, version in self._tensors.values():
            if private.version(copy) != version:
                tensor.detach().copy_(copy.detach())
        for record, twin, before in self._records:
            for name, value in getattr(twin, "__dict__", {}).items():
                if value is not before.get(name, MISSING):
                    vars(record)[name] = value
