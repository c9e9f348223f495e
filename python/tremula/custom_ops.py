"""PyTorch functions that stand for the C++ operators which IPU programs loaded into PopART."""

from collections.abc import Callable
from typing import Any

registered: dict[tuple[str, str], Callable[..., Any]] = {}


def register_custom_op(domain: str, name: str, function: Callable[..., Any]) -> None:
    """Makes `poptorch.custom_op` call `function(*inputs, **attributes)` for this operator.

    It returns a tensor or a sequence of them. It is captured like any other code, so autograd gives
    its gradient; for one of your own, call a `torch.autograd.Function`.
    """
    if not isinstance(domain, str) or not isinstance(name, str) or not callable(function):
        raise TypeError("register_custom_op takes a domain, a name and a function, in this order.")
    registered[domain, name] = function
