"""The functions that take lists of tensors, as loops. Fusion does what they are there for."""

from collections.abc import Callable
from typing import Any

import torch

_PREFIX = "_foreach_"


def _power_sum(x: torch.Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    return (x.to(dtype or x.dtype).abs() ** ord).sum()


def _single(name: str) -> Callable[..., Any] | None:
    stem, suffix = name.removesuffix("_"), "_" * name.endswith("_")
    special: dict[str, Callable[..., Any]] = {
        "norm": torch.linalg.vector_norm,
        "powsum": _power_sum,
        "pow": pow,
    }
    method = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(stem, stem) + suffix
    return special.get(name) or getattr(torch.Tensor, method, None)


def one_by_one(function: Any, args: Any, kwargs: dict[str, Any], call: Callable[..., Any]) -> Any:
    """Makes each `call(function, *args, **kwargs)`. NotImplemented, if it is no such function."""
    name = getattr(function, "__name__", "")
    single = _single(name.removeprefix(_PREFIX)) if name.startswith(_PREFIX) else None
    lists = [x for x in args if isinstance(x, list | tuple)] if single else []
    if single is None or len({len(x) for x in lists}) != 1:
        return NotImplemented

    if "addc" in name and (len(args) > 3 or "scalars" in kwargs):
        args, kwargs = args[:3], {"value": args[3] if len(args) > 3 else kwargs["scalars"]}

    def part(argument: Any, k: int) -> Any:
        is_each_ones = isinstance(argument, torch.Tensor) and argument.dim() and "addc" in name
        return argument[k] if isinstance(argument, list | tuple) or is_each_ones else argument

    results = tuple(
        call(single, *(part(x, k) for x in args), **{key: part(x, k) for key, x in kwargs.items()})
        for k in range(len(lists[0]))
    )
    return args[0] if name.endswith("_") else results
