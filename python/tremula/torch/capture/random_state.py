"""Follows PyTorch's generator through a capture.

Checkpoints and `fork_rng` wind it back, and `manual_seed` sets it, and no operator shows that. So
each draw also takes a number from the real generator: where that repeats, the draw repeats.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tremula.core.values import Graph
from tremula.torch.private import concrete


class RandomState:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._seed = secrets.randbits(63)  # no program sets this one
        self._streams: dict[int, int] = {}  # by the generator's number
        self.ignores_a_generator = False

    @contextlib.contextmanager
    def following(self, data_of: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Leaves the generator as it was."""
        generator = torch.default_generator
        before = generator.get_state()

        def set_state(state: torch.Tensor) -> Any:
            return generator.set_state(state if type(state) is torch.Tensor else data_of(state))

        generator.manual_seed(self._seed)
        try:
            with mock.patch.object(torch, "set_rng_state", set_state):
                yield
        finally:
            generator.set_state(before)

    @property
    def is_seeded(self) -> bool:
        """Whether the captured code has set it, so that each call draws the same."""
        return torch.default_generator.initial_seed() != self._seed

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        with concrete():
            number = int(torch.empty((), dtype=torch.int64).random_())
        graph = self._graph
        streams, key = graph.random_streams, graph.fixed_key
        graph.random_streams = self._streams.setdefault(number, streams)
        if self.is_seeded:
            graph.fixed_key = graph.full((), number, torch.int64)
        try:
            yield
        finally:
            graph.random_streams, graph.fixed_key = max(streams, graph.random_streams), key
