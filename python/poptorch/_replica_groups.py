"""Replicas that share an input, or have a weight of their own."""

import torch

from poptorch.enums import CommGroupType, VariableRetrievalMode
from tremula.errors import Error, located


def numbers(kind: int, size: int, replicas: int) -> tuple[int, ...]:
    """Each replica's group, for groups of `size`."""
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(CommGroupType(kind), size)
    if size < 1 or replicas % size:
        raise ValueError(
            located(
                f"Groups of {size} do not divide {replicas} replicas. Set the replication factor "
                "first."
            )
        )
    if kind == CommGroupType.Orthogonal:
        return tuple(r % (replicas // size) for r in range(replicas))
    return tuple(r // size for r in range(replicas))


def replicaGrouping(
    self: torch.nn.Parameter,
    comm_group_type: CommGroupType,
    shards: int,
    variable_retrieval_mode: VariableRetrievalMode,
) -> None:
    """Gives each group of `shards` replicas one entry of this parameter's first axis."""
    if variable_retrieval_mode != VariableRetrievalMode.OnePerGroup:
        raise Error(
            "Replicas of a group hold equal weights, so only VariableRetrievalMode.OnePerGroup is "
            "supported."
        )
    vars(self)["_replica_grouping"] = int(comm_group_type), shards


def of_weights(module: torch.nn.Module, replicas: int) -> dict[str, tuple[int, ...]]:
    groups = {}
    for name, parameter in module.named_parameters():
        if "_replica_grouping" not in vars(parameter):
            continue
        groups[name] = numbers(*vars(parameter)["_replica_grouping"], replicas)  # type: ignore[call-arg]
        if parameter.shape[:1] != (count := max(groups[name]) + 1,):
            raise Error(
                f"'{name}' has shape {list(parameter.shape)}, but needs a first axis of {count}, "
                "one for each group of replicas."
            )
    return groups


# Programs reach it through any parameter of any executor.
torch.nn.Parameter.replicaGrouping = replicaGrouping  # type: ignore[attr-defined]
