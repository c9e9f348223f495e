"""Reads and writes the engine's state as tensors."""

from typing import Any

import torch

import tremula._engine as _engine
from tremula.errors import Error
from tremula.torch.dtypes import TORCH_DTYPES
from tremula.torch.run.failures import explaining_failures


class Variables:
    """The engine's variables whose names share a prefix."""

    def __init__(self, state: _engine.State, lock: Any, prefix: str) -> None:
        self._state, self._lock, self._prefix = state, lock, prefix
        with lock:
            self.types = {
                n.removeprefix(prefix): t for n, t in state.variables() if n.startswith(prefix)
            }

    def read(self, name: str) -> torch.Tensor:
        kind = self.types[name]
        data = torch.empty(kind.shape, dtype=TORCH_DTYPES[kind.dtype], device="cpu")
        with self._lock, explaining_failures():
            self._state.read_into(self._prefix + name, data)
        return data

    def write(self, name: str, data: torch.Tensor) -> None:
        if kind := self.types.get(name):
            if tuple(kind.shape) != data.shape:
                raise Error(
                    f"'{self._prefix}{name}' has shape {kind.shape}, not {list(data.shape)}."
                )
            data = data.to(TORCH_DTYPES[kind.dtype])
        with self._lock, explaining_failures():
            self._state.write(self._prefix + name, data.detach().contiguous())
