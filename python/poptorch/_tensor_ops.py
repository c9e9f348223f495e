"""Operators that PopTorch added to PyTorch's."""

import collections
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poptorch._control_flow import CPU, for_loop
from tremula.errors import Error


def _expect_types(function: str, **arguments: tuple[Any, Any]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise Error(
                f"{function} takes {getattr(kind, '__name__', kind)} for '{name}', not "
                f"{type(value).__name__}."
            )


def _window(start: Tensor, size: int, step: int = 1) -> Tensor:
    if start.numel() != 1 or start.is_floating_point():
        raise Error(f"The start of a window is one integer, not {start.dtype}{list(start.shape)}.")
    return start.reshape(1).long() + torch.arange(0, size, step)


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """`tensor[start : start + size : step]` along `dim`, with `start` in a tensor."""
    _expect_types(
        "dynamic_slice",
        tensor=(tensor, Tensor),
        dim=(dim, int),
        start=(start, Tensor),
        size=(size, int),
        step=(step, int),
    )
    return tensor.index_select(dim, _window(start, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of `input` with `src` at `start : start + size` along `dim`."""
    _expect_types(
        "dynamic_update",
        input=(input, Tensor),
        src=(src, Tensor),
        dim=(dim, int),
        start=(start, Tensor),
        size=(size, int),
    )
    if input.dtype != src.dtype or input.dim() != src.dim() or src.shape[dim] != size:
        raise Error(
            f"dynamic_update cannot put {src.dtype}{list(src.shape)} as {size} slices into "
            f"{input.dtype}{list(input.shape)}."
        )
    return input.index_copy(dim, _window(start, size), src)


def _farthest_points(points: Tensor, count: int, random_start: bool) -> Tensor:
    def pick(chosen: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
        distances = distances.minimum((points - points[chosen[-1:]]).square().sum(1))
        return torch.cat([chosen[1:], distances.argmax()[None]]), distances

    first = torch.randint(len(points) if random_start else 1, (1,))
    return for_loop(count - 1, pick, [first.repeat(count), torch.full((len(points),), math.inf)])[0]


@torch.no_grad()
def fps(src: Tensor, ptr: list[int], ratio: float = 0.5, random_start: bool = False) -> Tensor:
    """Farthest-point sampling: the rows to keep of each cloud `src[ptr[i] : ptr[i + 1]]`."""
    _expect_types(
        "fps",
        src=(src, Tensor),
        ptr=(ptr, list),
        ratio=(ratio, float),
        random_start=(random_start, bool),
    )
    if (
        len(ptr) < 2
        or ptr != sorted(set(ptr))
        or ptr[0] != 0
        or ptr[-1] != len(src)
        or not 0 < ratio <= 1
    ):
        raise Error(f"fps needs ptr to rise from 0 to {len(src)}, and a ratio above 0 and up to 1.")
    points = src.reshape(len(src), -1).float()
    return torch.cat(
        [
            a + _farthest_points(points[a:b], math.ceil((b - a) * ratio), random_start)
            for a, b in itertools.pairwise(ptr)
        ]
    )


@torch.no_grad()
def nearest(x: Tensor, y: Tensor, batch_x: Any = None, batch_y: Any = None) -> Tensor:
    """For each row of `x`, the nearest row of `y` in the same sample."""
    batches = list | Tensor | None
    _expect_types(
        "nearest",
        x=(x, Tensor),
        y=(y, Tensor),
        batch_x=(batch_x, batches),
        batch_y=(batch_y, batches),
    )
    rows, columns = (
        torch.zeros(1) if b is None or len(b) == 0 else torch.as_tensor(b)
        for b in (batch_x, batch_y)
    )
    distances = (x.reshape(len(x), 1, -1).float() - y.reshape(len(y), -1).float()).square().sum(-1)
    return distances.masked_fill(rows[:, None] != columns, math.inf).argmin(1)


class _BeamSearch:
    """A class and not a closure, so that it can be exported."""

    def __init__(self, blank: int, beam_width: int, top_paths: int) -> None:
        self.blank, self.beam_width, self.top_paths = blank, beam_width, top_paths

    def _search(self, frames: list[list[float]]) -> list[tuple[tuple[int, ...], Any]]:
        # For each prefix, the log-probabilities that it ends in a blank, and in its last label.
        beams: list[tuple[tuple[int, ...], Any]] = [((), [0.0, -math.inf])]
        for frame in frames:
            grown: Any = collections.defaultdict(lambda: [-math.inf, -math.inf])
            for prefix, (ended, open_) in beams:
                either = np.logaddexp(ended, open_)
                moves = [(prefix, 0, either + frame[self.blank])]
                moves += [(prefix, 1, open_ + frame[last]) for last in prefix[-1:]]
                moves += [
                    ((*prefix, label), 1, (ended if prefix[-1:] == (label,) else either) + score)
                    for label, score in enumerate(frame)
                    if label != self.blank
                ]
                for target, state, score in moves:
                    grown[target][state] = np.logaddexp(grown[target][state], score)
            beams = sorted(grown.items(), key=lambda beam: -np.logaddexp(*beam[1]))[
                : self.beam_width
            ]
        return beams[: self.top_paths]

    def __call__(self, log_probs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        steps, samples, _ = log_probs.shape
        scores = torch.full((samples, self.top_paths), -math.inf, dtype=log_probs.dtype)
        labels = torch.zeros(samples, self.top_paths, steps, dtype=torch.int32)
        sizes = torch.zeros(scores.shape, dtype=torch.int32)
        for n in range(samples):
            for k, (prefix, ends) in enumerate(self._search(log_probs[: lengths[n], n].tolist())):
                scores[n, k], sizes[n, k] = float(np.logaddexp(*ends)), len(prefix)
                labels[n, k, : len(prefix)] = torch.tensor(prefix)
        return scores, sizes, labels


def ctc_beam_search_decoder(
    probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[Tensor]:
    """From log-probabilities [time, sample, class]: the best paths' scores, lengths and labels."""
    _expect_types("ctc_beam_search_decoder", probs=(probs, Tensor), lengths=(lengths, Tensor))
    return list(
        CPU(_BeamSearch(blank, beam_width, top_paths), "ctc_beam_search_decoder")(
            probs.detach(), lengths
        )
    )
