"""Reads and writes a store's variables as tensors."""

import torch

from tremula.core.store import Role, Store
from tremula.errors import Error
from tremula.torch.dtypes import TORCH_DTYPES
from tremula.torch.failures import explaining_failures


class Variables:
    """Those that have one of the roles now, or all."""

    def __init__(self, store: Store, *roles: Role) -> None:
        self._store = store
        self.held = store.variables(*roles)

    def read(self, name: str) -> torch.Tensor:
        kind = self.held[name].type
        data = torch.empty(kind.shape, dtype=TORCH_DTYPES[kind.dtype], device="cpu")
        with explaining_failures():
            self._store.read_into(name, data)
        return data

    def write(self, name: str, data: torch.Tensor, role: Role = Role.other) -> None:
        """`role` is for a new variable."""
        if variable := self.held.get(name):
            kind, role = variable.type, variable.role
            if tuple(kind.shape) != data.shape:
                raise Error(f"'{name}' has shape {kind.shape}, not {list(data.shape)}.")
            data = data.to(TORCH_DTYPES[kind.dtype])
        with explaining_failures():
            self._store.write(name, data.detach().contiguous(), role)
