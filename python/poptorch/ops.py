"""Operations and annotations for use in `forward`. Outside a compilation they are plain PyTorch."""

from typing import Any

import torch

from poptorch._blocks import BeginBlock, Block, BlockFunction, LegacyBeginBlockFn, removeBlocks
from poptorch._checks import expect
from poptorch._control_flow import CPU, cond, for_loop, ipu_print_tensor
from poptorch._custom_ops import accessAttributes, attributes_lists, custom_op
from poptorch._hints import (
    Attribute,
    MultiConv,
    NameScope,
    nop,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from poptorch._step.context import mark_loss
from poptorch._strategies import BlockId
from poptorch._tensor_ops import (
    ctc_beam_search_decoder,
    dynamic_slice,
    dynamic_update,
    fps,
    nearest,
)
from tremula.torch.capture.active import active

__all__ = [
    "CPU",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "BlockId",
    "LegacyBeginBlockFn",
    "MultiConv",
    "NameScope",
    "accessAttributes",
    "attributes_lists",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Marks `x` as the loss, after its "sum", its "mean" or, with "none", as it is."""
    expect(
        reduction in ("sum", "mean", "none"),
        f"The reduction must be 'sum', 'mean' or 'none', not {reduction!r}.",
    )
    return mark_loss(x if reduction == "none" else getattr(x, reduction)())


def recomputationCheckpoint(*tensors: Any) -> Any:
    """What is alive here is kept for the backward pass. What lies between two is computed again."""
    if active.tracer:
        active.tracer.origins.region += 1
    return tensors[0] if len(tensors) == 1 else tensors
