"""What a back end offers. The C++ engine and `tremula.xla` both meet this interface."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tremula._engine as _engine

Array = Any  # dense, on the host, and speaking DLPack
# Gets a function's number, and the addresses of its operands and of its results. It fills the
# results, or gives the addresses of memory that it lends until that function's next call.
HostCalls = Callable[[int, Sequence[int], Sequence[int]], Sequence[int] | None]


class Tf32(NamedTuple):
    """Whose float32 factors a GPU may round to ten bits."""

    products: bool = False
    convolutions: bool = False


class State(Protocol):
    """Holds variables on the device, for all programs that are compiled over it."""

    def write(self, name: str, array: Array, role: _engine.Role) -> None:
        """Adds the variable, if it is new."""

    def read_into(self, name: str, out: Array) -> None: ...

    def variables(self) -> list[_engine.Variable]: ...

    @property
    def bytes(self) -> int: ...


class Executable(Protocol):
    def run(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        host: HostCalls | None,
        poll: Callable[[], None] | None = None,
    ) -> None:
        """If it raises, the state is that of the last commit point."""

    @property
    def kernels(self) -> int: ...

    @property
    def arena_bytes(self) -> int: ...
