"""What keeps a call in step with other processes.

Each process decides for itself whether a call is plain, recorded or compiled, and a program whose
check fails is made again in PyTorch. So no program holds a collective: they run between parts.
"""

import gc
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tremula.torch import private
from tremula.torch.obstacles import Kind, Refusal


def refusal(cause: str = "It talks to other processes.") -> Refusal:
    way_out = "That runs between compiled parts, which need the source and no strict=True."
    return Refusal(Kind.COLLECTIVE, cause, way_out)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def membership() -> str:
    """All that a call can learn of the default group without talking to it."""
    return f"{dist.get_rank()} of {dist.get_world_size()}" if has_group() else ""


def count() -> int:
    """Of the collectives so far, including those that no dispatch mode has seen."""
    return private.count_collectives() if has_group() else 0


def reduced_weights() -> set[int]:
    """The ids of those that DDP watches. Its hooks are in C++, so nothing leads from them to it."""
    wrappers = [x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel)]
    return {id(weight) for wrapper in wrappers for weight in wrapper.parameters()}


def is_for_talking(value: Any) -> bool:
    """Whether it is a group, a store, a collective's handle, or a part of DDP that is in C++."""
    return str(type(value).__module__).startswith(private.DISTRIBUTED_MODULES)
