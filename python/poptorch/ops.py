"""Operations and annotations for use in `forward`. Outside a compilation they are plain PyTorch."""

import torch

from poptorch._blocks import BeginBlock, Block, BlockFunction, removeBlocks
from poptorch._checks import expect
from poptorch.enums import MatMulSerializationMode
from tremula.torch.capture import mark_loss

__all__ = [
    "BeginBlock",
    "Block",
    "BlockFunction",
    "NameScope",
    "identity_loss",
    "nop",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
]


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Marks `x` as the loss, after its "sum", its "mean" or, with "none", as it is."""
    expect(
        reduction in ("sum", "mean", "none"),
        f"The reduction must be 'sum', 'mean' or 'none', not {reduction!r}.",
    )
    return mark_loss(x if reduction == "none" else getattr(x, reduction)())


# The rest steered Graphcore's compiler, and have no bearing on results.


def nop(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    return tensor


def serializedMatMul(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> torch.Tensor:
    expect(
        isinstance(mode, MatMulSerializationMode),
        "The mode must be a poptorch.MatMulSerializationMode.",
    )
    return torch.matmul(lhs, rhs)


class NameScope:
    def __init__(self, name: str) -> None:
        expect(isinstance(name, str), "A NameScope's name must be a string.")
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass
