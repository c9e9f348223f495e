"""A step's Python runs once. What it logs or measures is replayed after each call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from tremula.errors import Error, located

_REDUCERS: dict[str, Any] = {
    "mean": torch.mean,
    "avg": torch.mean,
    "sum": torch.sum,
    "min": torch.min,
    "max": torch.max,
}


class _Result:
    """Stands for what a metric will return."""

    def __init__(self, call: int) -> None:
        self.call = call

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> None:
        raise Error(
            "A metric object runs after the step, so the step can only log its result. To compute "
            "with it, use torchmetrics.functional."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __torch_function__
    __truediv__ = __rtruediv__ = __neg__ = __float__ = __bool__ = __torch_function__


@dataclass
class Call:
    """It leaves the program among the step's outputs, with all micro-batches' tensors joined."""

    replay: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _log(module: Any, name: str, value: Any, **settings: Any) -> None:
    if isinstance(value, torch.Tensor) and value.numel() > 1:
        reducer = settings.get("reduce_fx", "mean")
        if settings.get("batch_size"):
            settings["batch_size"] *= value.numel()
        value = _REDUCERS.get(reducer, reducer)(value.float())
    module.log(name, value, **settings)


def _log_dict(module: Any, dictionary: Any, **settings: Any) -> None:
    if isinstance(dictionary, torch.nn.Module):  # a collection of metrics
        return module.log_dict(dictionary, **settings)
    for name, value in dictionary.items():
        _log(module, name, value, **settings)


def _check_logged(name: str, value: Any) -> None:
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise ValueError(located(f"'{name}' has {value.numel()} elements. Log its .mean()."))


class _Recorder:
    def __init__(self, module: Any) -> None:
        self._module = module
        self.calls: list[Call] = []

    def defer(self, replay: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Result:
        # Copies, since the step may go on to change a tensor in place.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        self.calls.append(Call(replay, args, kwargs))
        return _Result(len(self.calls) - 1)

    def log(self, name: str, value: Any, prog_bar: bool = False, **settings: Any) -> None:
        _check_logged(name, value)
        self.defer(_log, self._module, name, value, prog_bar=prog_bar, **settings)

    def log_dict(self, dictionary: Any, prog_bar: bool = False, **settings: Any) -> None:
        for name, value in dictionary.items() if isinstance(dictionary, dict) else ():
            _check_logged(name, value)
        self.defer(_log_dict, self._module, dictionary, prog_bar=prog_bar, **settings)


@contextlib.contextmanager
def recording(module: Any) -> Iterator[list[Call]]:
    import torchmetrics  # Lightning has imported it

    recorder = _Recorder(module)
    with contextlib.ExitStack() as patches:
        for name in ("log", "log_dict"):
            patches.enter_context(mock.patch.object(module, name, getattr(recorder, name)))
        for layer in module.modules():
            is_metric = isinstance(layer, torchmetrics.Metric | torchmetrics.MetricCollection)
            for name in ("forward", "update") if is_metric else ():
                deferred = functools.partial(recorder.defer, getattr(layer, name))
                patches.enter_context(mock.patch.object(layer, name, deferred))
        yield recorder.calls


def _has_result(structure: Any) -> bool:
    return any(isinstance(leaf, _Result) for leaf in pytree.tree_leaves(structure))


def replay(calls: list[Call], output: Any, lengths: list[tuple[list[Any], int]]) -> Any:
    """Fills the metrics' results into the step's output, and into what it has appended.

    `lengths` has each of the module's lists, with its length before the step.
    """
    results: list[Any] = []

    def filled(structure: Any) -> Any:
        return pytree.tree_map_only(_Result, lambda result: results[result.call], structure)

    for call in calls:
        results.append(call.replay(*filled(call.args), **filled(call.kwargs)))
    for items, length in lengths if calls else ():
        items[length:] = (filled(x) if _has_result(x) else x for x in items[length:])
    return filled(output) if calls else output
