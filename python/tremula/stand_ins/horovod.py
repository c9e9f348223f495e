"""`horovod.torch` for a job of one process."""

import enum
from collections.abc import Iterable
from typing import Any

import torch

import popdist


class ReduceOp(enum.Enum):
    Average, Sum, Adasum, Min, Max, Product = range(6)


Average, Sum, Adasum, Min, Max, Product = ReduceOp
init, shutdown = popdist.init, popdist.finalizeBackend
size = local_size = popdist.getNumInstances
rank = local_rank = popdist.getInstanceIndex


def is_initialized() -> bool:
    return popdist.isBackendInitialized()


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1,
    postscale_factor: float = 1,
) -> torch.Tensor:
    return (tensor * (prescale_factor * postscale_factor)).to(tensor.dtype)


def grouped_allreduce(
    tensors: Iterable[torch.Tensor], *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    return [allreduce(tensor, *args, **kwargs) for tensor in tensors]


def allgather(tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
    return torch.atleast_1d(tensor).clone()


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    if root_rank != 0:
        raise ValueError(f"There is no rank {root_rank}: the job has one process.")
    return obj


broadcast_ = broadcast_object


def broadcast(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    return broadcast_object(tensor, root_rank).clone()


def broadcast_parameters(params: Any, root_rank: int) -> None:
    broadcast_object(params, root_rank)


broadcast_optimizer_state = broadcast_parameters
