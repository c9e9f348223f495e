"""Cuts a call into its device iterations, and joins their results as the engine's loop does."""

from typing import Any

import torch

from poptorch._step.program import CompiledProgram
from poptorch._step.settings import RunSettings
from tremula.errors import Error
from tremula.torch import structures


def inputs_of(tensors: list[torch.Tensor], iteration: int, count: int) -> list[torch.Tensor]:
    return [x.detach().chunk(count)[iteration] for x in tensors] if count > 1 else tensors


def _combined(parts: list[torch.Tensor], mode: str, period: int) -> torch.Tensor:
    if mode == "Final":
        return parts[-1]
    if mode == "Sum":
        return torch.stack(parts).sum(0).to(parts[0].dtype)
    kept = parts[period - 1 :: period] if mode == "EveryN" else parts
    return kept[0] if len(kept) == 1 else torch.cat([torch.atleast_1d(x) for x in kept])


def joined(
    results: list[Any],
    anchored: list[dict[str, torch.Tensor]],
    last: CompiledProgram,
    settings: RunSettings,
) -> Any:
    """The anchors go to the `last` program."""
    for anchor in settings.anchors:
        parts = [each[anchor.short_name] for each in anchored]
        last.anchored[anchor.short_name] = _combined(parts, anchor.outputs, anchor.period)
    if len(results) == 1:
        return results[0]
    outputs = [structures.tensors_of(result) for result in results]
    if len({tuple(x.shape for x in each) for each in outputs}) > 1:
        raise Error(
            "The form of the model's results has changed between two device iterations of one "
            "call. Use deviceIterations(1), or change it between calls."
        )
    combined = (
        _combined(parts, settings.outputs if constant is None else "Final", settings.period)
        for constant, *parts in zip(last.micro_batch.constant_outputs, *outputs)
    )
    return structures.rebuild(results[-1], combined)
