"""Questions about the device, and hooks that hold for the whole process."""

import abc
from collections.abc import Iterator
from typing import Any

import torch

from poptorch._checks import expect
from tremula.torch import capture, structures


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Virtual IPUs are always there."""
    return True


def ipuHardwareVersion() -> int:
    return 2


def isRunningOnIpu() -> bool:
    """True inside a `forward` that is being compiled."""
    return capture.is_capturing()


class ICustomArgParser(abc.ABC):
    """Lets a type of your own carry tensors in and out of `forward`."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        """Yields its tensors, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """Returns a copy that holds the next tensors from the iterator."""


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser) -> None:
    expect(
        isinstance(arg_parser, ICustomArgParser),
        "The parser must derive from poptorch.ICustomArgParser.",
    )
    structures.custom_parsers[arg_data_type] = arg_parser
