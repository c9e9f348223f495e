"""Questions about the device, and hooks that hold for the whole process."""

import abc
import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from poptorch._checks import expect
from poptorch._step import captures
from poptorch._step.context import is_capturing
from tremula.errors import Error
from tremula.torch import private, structures


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Virtual IPUs are always there."""
    return True


def ipuHardwareVersion() -> int:
    return 2


def isRunningOnIpu() -> bool:
    """True inside a `forward` that is being compiled."""
    return is_capturing()


class ICustomArgParser(abc.ABC):
    """Lets a type of your own carry tensors in and out of `forward`."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        """Yields its tensors, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """Returns a copy that holds the next tensors from the iterator."""


def _register_hook(hooks: Any, hook: Callable[[], Any]) -> RemovableHandle:
    if not callable(hook):
        raise Error(f"A hook must be callable, not a {type(hook).__name__}.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """`hook()` runs before each model is captured."""
    return _register_hook(captures.before_capture, hook)


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    return _register_hook(captures.after_capture, hook)


def getIpuTensorId(x: torch.Tensor) -> int:
    """Equal for tensors that share their memory."""
    return private.storage_id(x)


def poptorchAtExit() -> None:
    """There is no device to release."""


class GraphParser(ICustomArgParser):
    """For PyTorch Geometric's Data, HeteroData and Batch."""

    def _places(self, graph: Any) -> list[tuple[Any, str]]:
        return [(store, key) for store in graph.stores for key in sorted(store.keys())]

    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        for store, key in self._places(struct):
            yield from structures.tensors_of(store[key])

    def constants(self, graph: Any) -> list[Any]:
        """Names and numbers. Text, such as each molecule's name, would compile for each batch."""
        found = [getattr(graph, "_num_graphs", None)]
        for store, key in self._places(graph):
            number = store[key] if isinstance(store[key], int | float) else None
            found.append((getattr(store, "_key", None), key, number))
        return found

    def mappings(self, graph: Any) -> list[Any]:
        return graph.stores

    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        graph = copy.copy(original_structure)
        for store, key in self._places(graph):
            store[key] = structures.rebuild(store[key], tensor_iterator)
        return graph


def registerGeometricCustomArgParsers() -> None:
    """Lets PyTorch Geometric's graphs be arguments and results."""
    graphs = importlib.import_module("torch_geometric.data")
    for kind in (graphs.Data, graphs.HeteroData):
        registerCustomArgParser(kind, GraphParser())


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """The parser serves subclasses too. None removes it."""
    if arg_parser is None:
        structures.custom_parsers.pop(arg_data_type, None)
        return
    expect(
        isinstance(arg_parser, ICustomArgParser),
        "The parser must derive from poptorch.ICustomArgParser.",
    )
    structures.custom_parsers[arg_data_type] = arg_parser
