"""Looks for cliffs: times each operator of PyTorch's test database beside eager, at two sizes.

The database's samples are tiny, so their tensors are repeated until the input has about a quarter
of a million elements, and then ten times as many. Eager makes its results dense and their own,
as ours are. What a call costs with nothing to do is taken off our time.
"""

import argparse
import functools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import poptorch
import tremula

ELEMENTS, ROW = 1 << 18, 256
SAMPLES_TRIED = 6
MOST_BYTES, MOST_SECONDS = 64 << 20, 0.1  # of eager, at the smaller size

Grow = Callable[[Tensor, int], Tensor]


class Operator(nn.Module):
    def __init__(self, op: Any, sample: Any, grow: Grow, factor: int) -> None:
        super().__init__()
        self.op = op
        leaves, self.structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.places = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and x.numel()]
        self.others = [None if n in self.places else x for n, x in enumerate(leaves)]
        self.inputs = [grow(leaves[n], factor).contiguous() for n in self.places]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        given = dict(zip(self.places, inputs))
        leaves = [given.get(n, x) for n, x in enumerate(self.others)]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves(self.op(first, *args, **kwargs))
        return [x for x in results if isinstance(x, Tensor)]

    def eager(self) -> list[Tensor]:
        given = {x.untyped_storage().data_ptr() for x in self.inputs}
        return [
            x.clone(memory_format=torch.contiguous_format)
            if x.untyped_storage().data_ptr() in given
            else x.contiguous()
            for x in self(*self.inputs)
        ]


def repeated(x: Tensor, first: int, last: int) -> Tensor:
    """Floats get a little noise, so that a sort has work to do."""
    counts = [1] * x.dim()
    counts[0] *= first
    counts[-1] *= last
    x = x.repeat(counts)
    return x * (1 - torch.rand_like(x) / 1000) if x.is_floating_point() else x


def ways_to_grow(lead: Tensor) -> Iterator[Grow]:
    """Long rows are tried first. Other tensors may grow along axes that match the lead's."""

    def way(last: int, only_lead: bool) -> Grow:
        first = max(ELEMENTS // (lead.numel() * last), 1)

        def grow(x: Tensor, factor: int) -> Tensor:
            if not x.dim() or (only_lead and x is not lead):
                return x
            is_a_row = x.dim() == 1 < lead.dim() and last > 1 and len(x) == lead.shape[-1]
            has_rows = len(x) == len(lead) and not is_a_row
            return repeated(
                x, first * factor if has_rows else 1, last if x.shape[-1] == lead.shape[-1] else 1
            )

        return grow

    for last in (math.ceil(ROW / lead.shape[-1]), 1):
        yield from (way(last, True), way(last, False))


def least_seconds(call: Callable[[], object]) -> float:
    times, start = list[float](), time.perf_counter()
    while len(times) < 2 or time.perf_counter() - start < 0.03:
        before = time.perf_counter()
        call()
        times.append(time.perf_counter() - before)
    return min(times)


def enlarged(op: Any) -> list[Operator] | None:
    """At both sizes, or None if eager takes none of the enlarged samples."""
    dtype = next(x for x in (torch.float32, torch.int64, torch.bool) if x in op.dtypes)
    samples = [(pytree.tree_leaves(s.input), s) for s in op.sample_inputs("cpu", dtype)]
    leads = [
        (x[0], s)
        for x, s in samples
        if x and isinstance(x[0], Tensor) and x[0].dim() and x[0].numel() > 1
    ]
    for lead, sample in sorted(leads, key=lambda pair: -pair[0].numel())[:SAMPLES_TRIED]:
        for grow in ways_to_grow(lead):
            try:
                small = Operator(op, sample, grow, 1)
                sizes = [x.nbytes for x in small.to("meta")(*(x.to("meta") for x in small.inputs))]
                if (
                    sizes
                    and max(sizes) <= MOST_BYTES // 10
                    and least_seconds(small.eager) < MOST_SECONDS
                ):
                    (large := Operator(op, sample, grow, 10)).eager()
                    return [small, large]
            except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
                continue
    return None


@functools.cache
def empty_call_seconds() -> float:
    model, x = poptorch.inferenceModel(nn.ReLU()), torch.ones(1)
    model(x)
    return least_seconds(lambda: model(x))


def times_eager(operator: Operator) -> float | None:
    """None if it is not native."""
    model = poptorch.inferenceModel(operator)
    try:
        model(*operator.inputs)
    except poptorch.Error:
        return None
    if tremula.inspect(model).fallback_ops:
        return None
    ours = least_seconds(lambda: model(*operator.inputs))
    return least_seconds(operator.eager) / max(ours - empty_call_seconds(), ours / 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    poptorch.setLogLevel("ERR")
    speeds, left_out = {}, 0
    for op in op_db:
        if (names and op.full_name not in names) or not op.dtypes & {torch.float32, torch.int64}:
            continue
        torch.manual_seed(0)
        operators = enlarged(op) or []
        small, large = [times_eager(x) for x in operators] or [None, None]
        if small is None or large is None:
            left_out += 1
            continue
        speeds[op.full_name] = small, large
        if names or min(small, large) < 0.5:
            shapes = " ".join(str(list(x.shape)) for x in operators[0].inputs)
            print(f"{op.full_name:44} {small:5.2f} {large:5.2f} times eager  {shapes}", flush=True)
    means = (statistics.geometric_mean(each) for each in zip(*speeds.values()))
    print(f"{len(speeds)} operators; {left_out} more are not native or could not be enlarged.")
    print("Geometric means: {:.2f} and {:.2f} times eager.".format(*means))
    print(
        "Under half of eager's speed at the larger size:",
        *(n for n, s in speeds.items() if s[1] < 0.5),
    )


if __name__ == "__main__":
    main()
