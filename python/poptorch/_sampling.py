"""Which samples make up a call's batch."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from tremula.errors import Error
from tremula.torch import structures


class JoinedBatches(data.Sampler[list[int]]):
    def __init__(self, batches: Any, count: int, drop_last: bool) -> None:
        self._groups = data.BatchSampler(batches, count, drop_last)

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[list[int]]:
        return (list(itertools.chain(*group)) for group in self._groups)  # type: ignore[arg-type]


class Partition(data.Sampler[int]):
    """One process's contiguous range of an order that all processes share."""

    def __init__(
        self, samples: int, process: int, processes: int, multiple: int | None, seed: int | None
    ) -> None:
        """With `multiple`, all ranges have one length. With `seed`, each epoch has a new order."""
        self._samples, self._seed, self._epoch = samples, seed, 0
        share, rest = divmod(samples, processes)
        if multiple:
            self._length = share // multiple * multiple
            self._start = process * self._length
        else:
            self._length, self._start = (
                share + (process < rest),
                process * share + min(process, rest),
            )
        if self._length == 0:
            raise Error(
                f"{samples} samples are too few for a batch in each of {processes} processes. Use "
                "smaller batches."
            )
        self._spare = samples - self._length * processes if multiple else 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        # Every other epoch ends at the last sample, so that the dropped ones get their turn.
        start, order = self._start + self._epoch % 2 * self._spare, torch.arange(self._samples)
        if self._seed is not None:
            order = torch.randperm(
                self._samples, generator=torch.Generator().manual_seed(self._seed + self._epoch)
            )
        self._epoch += 1
        yield from order[start : start + self._length].tolist()


def rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    """The same samples, in batches of `size`."""
    held: list[torch.Tensor] = []
    for batch in batches:
        tensors: list[torch.Tensor] = []
        structures.flatten(batch, tensors)
        held = (
            [torch.cat(pair) for pair in zip(held, tensors)] if held and len(held[0]) else tensors
        )
        while len(held[0]) >= size:
            yield structures.rebuild(batch, (x[:size] for x in held))
            held = [x[size:] for x in held]
    if held and len(held[0]) and not drop_last:
        yield structures.rebuild(batch, iter(held))
