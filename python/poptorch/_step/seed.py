"""Where a session's random numbers come from."""

import torch

from tremula.core.store import Role, Store
from tremula.torch.state.variables import Variables


class Seed:
    """PyTorch's generator gives each call its seed, until the state is asked for or set. From then
    on that state alone decides, so that it can be saved."""

    def __init__(self, store: Store, given: int | None) -> None:
        self._store, self.is_own = store, given is not None
        with torch.inference_mode(False):
            self._drawn = torch.empty((), dtype=torch.int64, device="cpu")
            self._zero = torch.zeros_like(self._drawn)
        # A model that draws nothing leaves the generator alone.
        twin = torch.Generator().set_state(torch.default_generator.get_state())
        self.write([int(self._drawn.random_(generator=twin)) if given is None else given, 0])

    def before_drawing(self) -> None:
        if not self.is_own:
            self._store.write("random/seed", self._drawn.random_(), Role.random)
            self._store.write("random/calls", self._zero, Role.random)

    def read(self) -> list[int]:
        """The seed, and the number of calls since it was set."""
        read = Variables(self._store, Role.random).read
        return [int(read("random/seed")), int(read("random/calls"))]

    def write(self, state: list[int]) -> None:
        for name, number in zip(("seed", "calls"), state, strict=True):
            wrapped = torch.tensor((number + 2**63) % 2**64 - 2**63, device="cpu")
            self._store.write(f"random/{name}", wrapped, Role.random)
