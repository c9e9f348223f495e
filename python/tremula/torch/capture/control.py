"""Loops and branches whose bodies are captured once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tremula.errors import Error
from tremula.torch.capture.active import active

if TYPE_CHECKING:  # a recording does without the IR
    from tremula.core.values import Value

Tensors = Sequence[torch.Tensor]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def _types(values: list[Value]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in values) or "nothing"


def plain_scan(
    body: Body, carries: Tensors, rows: Tensors, reverse: bool
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """`scan` as a Python loop, which autograd does see through."""
    order = -1 if reverse else 1
    yielded = []
    for row in list(zip(*rows))[::order]:
        carries, parts = body(carries, row)
        yielded.append(parts)
    return list(carries), [torch.stack(parts) for parts in zip(*yielded[::order])]


def scan(
    body: Body,
    carries: Tensors,
    rows: Tensors = (),
    reverse: bool = False,
    count: int | None = None,
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Runs `carries, yielded = body(carries, row of each of rows)` for each row, or `count` times.

    Returns the last carries, and what was yielded, stacked. Autograd does not see through it.
    """
    tracer = active.tracer
    if tracer is None:
        return (active.recorded_scan or plain_scan)(body, carries, rows, reverse)
    iterations = len(rows[0]) if count is None else count

    def in_order(x: Value) -> Value:
        return x.narrow(0, iterations - 1, iterations, -1) if reverse else x

    def iteration(counter: Value, carried: list[Value]) -> list[Value]:
        pieces = [x.piece(counter).reshape(x.shape[1:]) for x in sequences]
        with tracer.storages.scope():
            new, yielded = body(*([tracer.tensor_for(x) for x in xs] for xs in (carried, pieces)))
            following = [tracer.value_of(x) for x in new]
            stacked = [tracer.value_of(x).unsqueeze(0) for x in yielded]
        if _types(carried) != _types(following):
            raise Error(
                f"A loop's body takes {_types(carried)} but gives {_types(following)}. "
                "Make it return one tensor of the same type and shape for each that it takes."
            )
        return following + stacked

    sequences = [in_order(tracer.value_of(x)) for x in rows]
    results = tracer.graph.loop(iterations, [tracer.value_of(x) for x in carries], iteration)
    last, stacks = results[: len(carries)], map(in_order, results[len(carries) :])
    return [tracer.tensor_for(x) for x in last], [tracer.tensor_for(x) for x in stacks]


class Recurrence(torch.autograd.Function):
    """`carry = step(carry, row, *others)` for each row. Carry and rows get gradients."""

    @staticmethod
    def forward(
        context: Any,
        step: Callable[..., torch.Tensor],
        carry: torch.Tensor,
        rows: torch.Tensor,
        *others: torch.Tensor,
    ) -> torch.Tensor:
        (last,), (earlier,) = scan(
            lambda now, row: ([step(*now, *row)], now), [carry], [rows, *others]
        )
        context.step = step
        context.save_for_backward(earlier, rows, *others)
        return last

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        def body(gradients: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
            sources = [x.requires_grad_() for x in row[:2]]
            with torch.enable_grad():
                to_carry, to_row = torch.autograd.grad(context.step(*row), sources, gradients)
            return [to_carry], [to_row]

        saved = context.saved_tensors
        (to_carry,), (to_rows,) = scan(body, [gradient], saved, reverse=True)
        return None, to_carry, to_rows, *[None] * (len(saved) - 2)


def choose(condition: torch.Tensor, *branches: Callable[[], Tensors]) -> list[torch.Tensor]:
    """The results of the first branch if the condition holds, else of the second. Only one runs."""
    tracer = active.require_tracer()
    holds = tracer.value_of(condition).to(torch.bool).reshape(())

    def captured(branch: Callable[[], Tensors], others: list[Value] | None) -> list[Value]:
        with tracer.storages.scope():
            values = [tracer.value_of(x) for x in branch()]
        if others is not None and _types(values) != _types(others):
            raise Error(
                f"One branch gives {_types(others)}, and the other {_types(values)}. Make them "
                "agree."
            )
        return values

    first = tracer.graph.when(holds, [], lambda: captured(branches[0], None))
    results = tracer.graph.when(~holds, first, lambda: captured(branches[1], first))
    return [tracer.tensor_for(x) for x in results]
