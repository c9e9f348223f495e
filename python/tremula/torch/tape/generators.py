"""Follows random generators through a recorded call, also where it winds them back."""

import torch

from tremula.torch import private
from tremula.torch.obstacles import Kind, Obstacles
from tremula.torch.tape.entries import Entry, Mark, Rewind


def _state_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


class Generators:
    """Checkpoints and `fork_rng` save and restore states, which no operator shows.

    The tape calls a generator by its place in `all`.
    """

    def __init__(self, entries: list[Entry], obstacles: Obstacles) -> None:
        self._entries, self._obstacles = entries, obstacles
        self.all: list[torch.Generator] = []
        self._expected: dict[int, bytes] = {}
        self._marks: dict[tuple[int, bytes], Mark] = {}

    def add(self, generator: torch.Generator) -> None:
        """One that is older than the call."""
        if self._find(generator) is None:
            self.all.append(generator)
            self._follow(len(self.all) - 1)

    def _find(self, generator: torch.Generator) -> int | None:
        """The dispatcher may give another Python object for the same generator."""
        wanted = private.generator_id(generator)
        return next((n for n, x in enumerate(self.all) if private.generator_id(x) == wanted), None)

    def _follow(self, number: int) -> None:
        """From its present state on."""
        state = self._expected[number] = _state_of(self.all[number])
        if (number, state) not in self._marks:
            mark = self._marks[number, state] = Mark(len(self._marks), number)
            self._entries.append(mark)

    def before_draw(self, generator: torch.Generator) -> int:
        """Gives its number."""
        number = self._find(generator)
        if number is None:
            cause = "It draws from a generator of its own making."
            self._obstacles.add(Kind.RANDOMNESS, cause, "Make that outside the function.")
            return 0
        if (state := _state_of(generator)) != self._expected[number]:
            if mark := self._marks.get((number, state)):
                self._entries.append(Rewind(mark))
            else:
                self._obstacles.add(Kind.RANDOMNESS, "It sets a random generator's state.")
        self._follow(number)
        return number

    def has_drawn(self, number: int) -> bool:
        return _state_of(self.all[number]) != self._expected[number]

    def after_draw(self, number: int) -> None:
        self._follow(number)

    def finish(self) -> None:
        for generator in self.all:
            self.before_draw(generator)
