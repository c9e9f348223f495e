"""Variables that stay on XLA's devices between calls."""

import math
import os
from typing import Any

import jax
import numpy as np

import tremula._engine as _engine
from tremula.core.arrays import numpy_dtype, view
from tremula.core.backend import Array


def _spelled(kind: _engine.Type) -> str:
    return f"{kind.dtype.name}[{','.join(map(str, kind.shape))}]"


class XlaState:
    def __init__(self, devices: list[Any]) -> None:
        self.devices = devices
        self._variables: dict[str, _engine.Variable] = {}
        self.arrays: dict[str, Any] = {}  # NumPy's, until a program wants them
        self._owner = os.getpid()

    def _held(self, name: str, kind: _engine.Type) -> Any:
        if os.getpid() != self._owner:
            raise _engine.UserError("XLA does not survive a fork. Start the process by 'spawn'.")
        if name not in self._variables:
            raise _engine.UserError(f"The device holds no '{name}'.")
        held, array = self._variables[name].type, self.arrays[name]
        if (held.dtype, held.shape) != (kind.dtype, kind.shape):
            raise _engine.UserError(
                f"'{name}' is {_spelled(held)} on the device, but {_spelled(kind)} here."
            )
        if isinstance(array, jax.Array) and array.is_deleted():
            raise _engine.UserError(
                f"The device lost '{name}' when a call failed. The host has the weights as they "
                "were last copied to it; wrap the model anew to go on from those."
            )
        return array

    def declare(self, variable: _engine.Variable) -> None:
        """A new variable is zero."""
        name, kind = variable.name, variable.type
        if name not in self._variables:
            self._variables[name] = variable
            self.arrays[name] = np.zeros(kind.shape, numpy_dtype(kind.dtype))

    def placed(self, name: str, kind: _engine.Type, sharding: Any) -> jax.Array:
        array = self._held(name, kind)
        if getattr(array, "sharding", None) != sharding:
            array = self.arrays[name] = jax.device_put(array, sharding)
        return array

    def write(self, name: str, array: Array, role: _engine.Role) -> None:
        self._variables[name] = _engine.Variable(name, _engine.describe(array)[0], role, False)
        self.arrays[name] = view(array).copy()

    def read_into(self, name: str, out: Array) -> None:
        np.copyto(view(out), self._held(name, _engine.describe(out)[0]))

    def variables(self) -> list[_engine.Variable]:
        return [self._variables[name] for name in sorted(self._variables)]

    @property
    def bytes(self) -> int:
        types = (variable.type for variable in self._variables.values())
        return sum(math.prod(t.shape) * numpy_dtype(t.dtype).itemsize for t in types)
