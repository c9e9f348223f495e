"""Keeps the weights of a job's processes equal: one start, then the same sums of gradients."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from poptorch._step.settings import RunSettings
from tremula.core.store import Role
from tremula.errors import Error
from tremula.profiles import RECEIVE, SEND
from tremula.torch import job
from tremula.torch.state.variables import Variables

# Large enough to hide the cost of a message, and small enough to leave early.
_BUCKET_BYTES = 4 << 20


def start_equal(variables: Variables, settings: RunSettings) -> None:
    """Gives all processes the first one's weights, buffers, optimizer state and seed."""
    job.connect(settings.process, settings.processes)
    names = sorted(name for name, v in variables.held.items() if v.role != Role.setting)
    types = {name: variables.held[name].type for name in names}
    own = {name: f"{kind.dtype.name}{kind.shape}" for name, kind in types.items()}
    own |= {n: str(getattr(settings, n)) for n in ("iterations", "accumulation", "replicas")}
    first, *others = job.gathered(own)
    for process, other in enumerate(others, 1):
        for name in sorted(first | other):
            if first.get(name) != other.get(name):
                raise Error(
                    f"Processes 0 and {process} differ in '{name}': {first.get(name)} and "
                    f"{other.get(name)}. Give all the same model, optimizer and options."
                )
    for name in names:
        variables.write(name, job.broadcast(variables.read(name)))


class _Bucket:
    def __init__(self, counts: list[int], dtype: torch.dtype) -> None:
        self._counts, self._dtype = counts, dtype
        self.work: Any = None

    @functools.cached_property
    def _memory(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(sum(self._counts), dtype=self._dtype, device="cpu")

    @functools.cached_property
    def _parts(self) -> list[tuple[int, int]]:
        return [(part.data_ptr(), part.nbytes) for part in self._memory.split(self._counts)]

    def send(self, operands: list[int], _: list[int]) -> None:
        if self.work:
            raise Error(
                "An update was cut short, so this process is out of step with the others. Start "
                "the job again from its last checkpoint."
            )
        for (part, size), gradient in zip(self._parts, operands, strict=True):
            ctypes.memmove(part, gradient, size)
        with job.talking():
            self.work = dist.all_reduce(self._memory, async_op=True)

    def receive(self, _: list[int], results: list[int]) -> None:
        with job.talking():
            self.work.wait()
        self.work = None
        for (part, size), gradient in zip(self._parts, results, strict=True):
            ctypes.memmove(gradient, part, size)


class GradientExchange:
    """The buckets of one program, and the host functions that JobSpec in step.h describes."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.buckets: list[list[int]] = []
        self.functions: list[tuple[str, Callable[[list[int], list[int]], None]]] = []
        dtypes = [torch.promote_types(weight.dtype, torch.float32) for weight in weights]
        # The backward pass reaches the last weights first.
        for dtype, numbers in itertools.groupby(reversed(range(len(weights))), dtypes.__getitem__):
            members, size = [], 0
            for number in numbers:
                members.append(number)
                size += weights[number].numel() * dtype.itemsize
                if size >= _BUCKET_BYTES:
                    self._add(members, weights, dtype)
                    members, size = [], 0
            if members:
                self._add(members, weights, dtype)

    def _add(self, members: list[int], weights: list[torch.Tensor], dtype: torch.dtype) -> None:
        bucket = _Bucket([weights[number].numel() for number in members], dtype)
        self.buckets.append(members)
        self.functions += [(SEND, bucket.send), (RECEIVE, bucket.receive)]
