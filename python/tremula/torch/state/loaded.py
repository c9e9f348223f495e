"""What `tremula.load` returns."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core import locks
from tremula.errors import Error
from tremula.torch.dtypes import TORCH_DTYPES, as_real, engine_dtype
from tremula.torch.failures import explaining_failures


def _empty(described: _engine.NamedType) -> torch.Tensor:
    return torch.empty(described.type.shape, dtype=TORCH_DTYPES[described.type.dtype], device="cpu")


def _cut(room: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The result lies at the start. A view of it would keep the rest alive."""
    if room.shape == tuple(shape):
        return room
    return room.view(-1)[: math.prod(shape)].view(shape).clone()


def _dense(name: str, tensor: Any) -> torch.Tensor:
    if not torch.is_tensor(tensor) or not tensor.is_cpu or tensor.layout != torch.strided:
        raise Error(f"'{name}' must be a dense tensor on the CPU.")
    tensor = as_real(tensor.detach()).resolve_neg().contiguous()
    engine_dtype(tensor.dtype)
    return tensor


class Export:
    """An exported call, compiled for this CPU, with its own copy of the variables."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.lock = locks.lock_for(self)
        with explaining_failures():
            self._loaded: Any = _engine.Export(Path(path))  # its stub knows only NumPy's arrays
        self._variables = {x.name: x for x in self._loaded.variables}
        self.inputs: Sequence[str] = tuple(x.name for x in self._loaded.inputs)
        self.outputs: Sequence[str] = tuple(x.name for x in self._loaded.outputs)
        self._is_busy = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        """Takes the inputs in order or by name, and gives the outputs by name."""
        given = dict(zip(self.inputs, args)) | kwargs
        if len(args) + len(kwargs) != len(self.inputs) or given.keys() != set(self.inputs):
            raise Error(f"The export takes each of {list(self.inputs)} once.")
        inputs = [_dense(name, given[name]) for name in self.inputs]
        outputs = [_empty(x) for x in self._loaded.outputs]
        with self.lock, explaining_failures():
            if self._is_busy:
                raise Error("A signal handler called the export inside its own call.")
            self._is_busy = True
            try:
                shapes = self._loaded.run(inputs, outputs)
            finally:
                self._is_busy = False
        return dict(zip(self.outputs, map(_cut, outputs, shapes)))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Copies of the variables."""
        state = {name: _empty(x) for name, x in self._variables.items()}
        with self.lock, explaining_failures():
            for name, tensor in state.items():
                self._loaded.read_into(name, tensor)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets those variables that it names, or none if one does not fit. Types are converted."""
        checked = {}
        for name, value in state.items():
            if name not in self._variables:
                raise Error(f"The export has no variable '{name}'. state_dict() lists them.")
            own = _empty(self._variables[name])
            is_number = isinstance(value, int | float)
            tensor = _dense(name, torch.tensor(value, dtype=own.dtype) if is_number else value)
            if tensor.shape != own.shape:
                raise Error(f"'{name}' has shape {list(own.shape)}, not {list(tensor.shape)}.")
            checked[name] = tensor.to(own.dtype)
        with self.lock, explaining_failures():
            for name, tensor in checked.items():
                self._loaded.write(name, tensor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the export again, with the current variables."""
        with self.lock, explaining_failures():
            self._loaded.save(Path(path))
