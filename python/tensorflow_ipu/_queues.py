"""What the two kinds of queue share."""

import inspect
from collections.abc import Callable
from typing import Any


def read_arguments(
    old: Callable[..., Any], new: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Reads the arguments by the signature that they were written for. Up to SDK 2.3, a queue's
    name came first."""
    is_old = (
        isinstance(args[0], str)
        if args
        else not kwargs.keys() <= inspect.signature(new).parameters.keys()
    )
    return (old if is_old else new)(*args, **kwargs)
