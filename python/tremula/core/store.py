"""The variables that a function's programs work on."""

import functools
from collections.abc import Callable

import tremula._engine as _engine
from tremula.core import locks
from tremula.core.backend import Array, State

Role = _engine.Role


class Store:
    """It owns a copy of each variable that is not bound to the user's memory, so it also knows
    whether the host's side has fallen behind."""

    def __init__(self, make_state: Callable[[], State]) -> None:
        self._make_state = make_state
        self.lock = locks.lock_for(self)  # held by a run too, since that has no GIL
        self.host_is_stale = False

    @functools.cached_property
    def state(self) -> State:
        """Made at its first use, when the device has been configured."""
        return self._make_state()

    def variables(self, *roles: Role) -> dict[str, _engine.Variable]:
        """Those with one of these roles, or all."""
        with self.lock:
            return {v.name: v for v in self.state.variables() if not roles or v.role in roles}

    def read_into(self, name: str, out: Array) -> None:
        with self.lock:
            self.state.read_into(name, out)

    def write(self, name: str, array: Array, role: Role) -> None:
        with self.lock:
            self.state.write(name, array, role)

    def clear(self) -> None:
        """Programs that were compiled over it must go too."""
        with self.lock:
            vars(self).pop("state", None)
            self.host_is_stale = False
