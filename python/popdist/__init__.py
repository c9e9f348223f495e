"""Graphcore's `popdist`, for a job of one process."""

from collections.abc import Callable, Collection
from typing import Any

_initialized = False


def init() -> None:
    global _initialized
    _initialized = True


def finalizeBackend() -> None:
    global _initialized
    _initialized = False


def isBackendInitialized() -> bool:
    return _initialized


def isPopdistEnvSet() -> bool:
    return False


def getNumInstances() -> int:
    return 1


def getInstanceIndex() -> int:
    return 0


def checkNumIpusPerReplica(expected: int) -> bool:
    return True


def synchronize() -> None:
    """One process has nobody to wait for."""


def execute_on_instances(
    instances: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return function(*args, **kwargs) if getInstanceIndex() in instances else None


# Without a launcher, the job has one replica on one IPU.
getNumTotalReplicas = getNumLocalReplicas = getNumIpusPerReplica = getNumInstances
getLocalInstanceIndex = getReplicaIndexOffset = getInstanceIndex
initializeBackend = init
