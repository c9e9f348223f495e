"""What `forward` does to its module's parameters, buffers, layers and hooks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from tremula.errors import Error, strict
from tremula.torch import private
from tremula.torch.fallback import TensorSpec

hooks_of_captures: set[int] = set()  # by the ids of their handles


def _can_overwrite(old: object, new: object) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return False
    is_alike = TensorSpec.of(old) == TensorSpec.of(new)
    return is_alike and not isinstance(old, torch.nn.Parameter) and not strict()


@contextlib.contextmanager
def registries_kept(module: torch.nn.Module, line: str | None) -> Iterator[None]:
    """Inside a capture. A buffer that is replaced by its like is written in place instead."""
    with private.without_function_hooks():
        saved = [
            (f"{path}." if path else "", registry, dict(registry.items()))
            for path, layer in module.named_modules()
            for registry in private.registries(layer)
        ]
    first_hook, rebound = RemovableHandle.next_id, list[tuple[str, Any, Any]]()
    try:
        yield
    finally:
        hooks_of_captures.update(range(first_hook, RemovableHandle.next_id))
        with private.without_function_hooks():
            for prefix, registry, before in saved:
                now = dict(registry.items())
                names = [
                    n for n, old in before.items() if old is not None and now.get(n) is not old
                ]
                rebound += [(prefix + name, before[name], now.get(name)) for name in names]
                if isinstance(registry, dict):
                    registry.clear()
                    registry.update(before)
    for name, old, new in rebound:
        if not _can_overwrite(old, new):
            raise Error(
                f"`forward` rebinds or deletes '{name}', which a compiled program cannot follow. "
                "Change it in place instead, with += or .copy_().",
                line,
            )
    with torch.no_grad():
        for old, new in [(old, new.clone()) for _, old, new in rebound]:  # they may swap
            old.copy_(new)
