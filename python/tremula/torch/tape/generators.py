"""Follows random generators through a recorded call, also where it winds them back."""

import torch

from tremula.torch import private
from tremula.torch.refusals import MOVE_IT_OUT, Refusals
from tremula.torch.tape.entries import Entry, Mark, Rewind


def state_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


class Generators:
    """Checkpoints and `fork_rng` save and restore states, which no operator shows."""

    def __init__(self, tape: list[Entry], refusals: Refusals) -> None:
        self._tape, self._refusals = tape, refusals
        self._expected: dict[torch.Generator, bytes] = {}
        self._marks: dict[tuple[torch.Generator, bytes], Mark] = {}

    def follow(self, generator: torch.Generator) -> None:
        """From its present state on."""
        state = self._expected[generator] = state_of(generator)
        if (generator, state) not in self._marks:
            self._tape.append(self._marks.setdefault((generator, state), Mark(generator)))

    def known(self, generator: torch.Generator) -> torch.Generator:
        """The dispatcher may give another Python object for the same generator."""
        same = (
            x for x in self._expected if private.generator_id(x) == private.generator_id(generator)
        )
        return next(same, generator)

    def catch_up(self, generator: torch.Generator) -> None:
        """Before a draw."""
        if generator not in self._expected:
            self._refusals.add("It draws from a generator of its own making. Make that outside.")
        elif (state := state_of(generator)) != self._expected[generator]:
            if mark := self._marks.get((generator, state)):
                mark.is_needed = True
                self._tape.append(Rewind(mark))
            else:
                self._refusals.add(f"It sets a random generator's state. {MOVE_IT_OUT}")
        self.follow(generator)

    def has_drawn(self, generator: torch.Generator) -> bool:
        before = self._expected[generator]
        self.follow(generator)
        return before != self._expected[generator]

    def finish(self) -> None:
        for generator in list(self._expected):
            self.catch_up(generator)
