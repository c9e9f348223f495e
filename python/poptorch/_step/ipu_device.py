"""In `forward`, tensors report the device "ipu", since programs and libraries branch on it.

They stay on the CPU, because autograd aborts the process for a device that has no back end. So
PyTorch's own code sees the CPU, and an IPU that is passed to it stands for the CPU.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import has_torch_function_unary

from poptorch._step.context import is_capturing
from tremula.errors import is_users
from tremula.torch.private import FakeTensor

IPU = torch.device("ipu", 0)

_ANSWERS = {
    getattr(torch.Tensor, name).__get__: answer
    for name, answer in (("device", IPU), ("is_ipu", True), ("is_cpu", False))
}
# These take a device, and no function mode sees their calls.
_AUTOCAST_FUNCTIONS = (
    *("is_autocast_enabled", "set_autocast_enabled"),
    *("get_autocast_dtype", "set_autocast_dtype"),
)


def on_host(value: Any) -> Any:
    """The CPU in place of an IPU. Any other value stays."""
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == "ipu" else value
    return "cpu" if isinstance(value, str) and value.partition(":")[0] == "ipu" else value


def answer(function: Any) -> Any:
    """For a function mode: what a question about the device gives, or None if PyTorch answers."""
    if function not in _ANSWERS:
        return None
    reader = sys._getframe(1)
    while reader.f_back and reader.f_code.co_name == "__torch_function__":
        reader = reader.f_back
    return _ANSWERS[function] if is_users(reader) else None


def _taking_ipus(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(on_host, args), **{name: on_host(x) for name, x in kwargs.items()})

    return call


_Generator = torch.Generator


class _GeneratorType(type(_Generator)):  # type: ignore[misc]
    """Keeps Generator a class, since other code tests for it."""

    __call__ = staticmethod(_taking_ipus(_Generator))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


_fake_device = vars(FakeTensor)["device"]


def _device(fake: torch.Tensor) -> torch.device:
    """A fake tensor's own property asks no function mode. In a shape rule, those are off."""
    if has_torch_function_unary(fake) and is_capturing() and is_users(sys._getframe(1)):
        return IPU
    return _fake_device.fget(fake)


_REPLACEMENTS: list[tuple[Any, str, Any]] = [
    (FakeTensor, "device", property(_device)),
    (torch, "Generator", _GeneratorType("Generator", (), {})),
]


@contextlib.contextmanager
def pretending() -> Iterator[None]:
    functions = [(torch, name) for name in _AUTOCAST_FUNCTIONS] + [(torch.autocast, "__init__")]
    wrapped = [(owner, name, _taking_ipus(getattr(owner, name))) for owner, name in functions]
    with contextlib.ExitStack() as patches:
        for owner, name, replacement in _REPLACEMENTS + wrapped:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield
