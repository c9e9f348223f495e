"""Private names of PopTorch that programs use all the same."""

from typing import Any

import torch

from poptorch._executor import PoplarExecutor
from tremula.errors import Error
from tremula.torch.state import tracking

__all__ = ["PoplarExecutor"]


def createPoptorchError(msg: str) -> Error:
    return Error(msg)


def isDispatchTracing() -> bool:
    """False, since tensors need not be made on device "ipu"."""
    return False


def isWrapped(obj: Any) -> bool:
    return hasattr(type(obj), "_untracked_class")


def unwrapIfWrapped(obj: Any) -> Any:
    tracking.refresh(obj)
    obj.__class__ = getattr(type(obj), "_untracked_class", type(obj))
    return obj


def _restoreWrapperIfNecessary(obj: Any) -> Any:
    tracking.update_class(obj)
    return obj


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Gives the module and its tensors their own classes, with current weights, for saving."""
    for part in tracking.parts(getattr(model, "_user_model", model)):
        unwrapIfWrapped(part)


def rewrapModelIfNecessary(model: torch.nn.Module) -> None:
    for part in tracking.parts(getattr(model, "_user_model", model)):
        _restoreWrapperIfNecessary(part)
