"""A store's own copy of a module's parameters and buffers."""

import itertools
from collections.abc import Iterable

import torch

from tremula.core import locks
from tremula.core.store import Role, Store
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.dtypes import TORCH_DTYPES
from tremula.torch.failures import explaining_failures
from tremula.torch.state.variables import Variables


def variable_name(tensor_name: str) -> str:
    """Exports hold these names."""
    return f"model/{tensor_name}"


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers; tied ones once."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without autograd or a subclass's hooks."""
    with private.without_function_hooks():
        return tensor.detach()


class ModuleCopy:
    def __init__(self, store: Store, module: torch.nn.Module, copies: dict[str, int]) -> None:
        """The store holds the tensors in `copies` so many times, on a new first axis."""
        self._store, self._copies = store, copies
        self.tensors = {name: x for name, x in named_tensors(module).items() if x.numel()}

    def upload(self, names: Iterable[str] | None = None, may_change_types: bool = False) -> None:
        with self._store.lock, locks.copying, explaining_failures():
            held = {} if may_change_types else self._store.variables(Role.model)
            for name in self.tensors if names is None else names:
                data = _plain(self.tensors[name])
                if name in self._copies:
                    data = data.expand(self._copies[name], *data.shape)
                if variable := held.get(variable_name(name)):
                    dtype, shape = TORCH_DTYPES[variable.type.dtype], tuple(variable.type.shape)
                    if (dtype, shape) != (data.dtype, data.shape):
                        raise Error(
                            f"'{name}' has changed its type or shape since compiling. Call "
                            "destroy() first."
                        )
                self._store.write(variable_name(name), data.contiguous(), Role.model)

    def download(self) -> None:
        """Into the module's own tensors. Of several copies, they get the first."""
        variables = Variables(self._store, Role.model)
        # A model that is being captured may use these weights.
        with self._store.lock, locks.copying, private.concrete():
            for name, tensor in self.tensors.items():
                data = variables.read(variable_name(name))
                _plain(tensor).copy_(data[0] if name in self._copies else data)
            self._store.host_has_caught_up()
