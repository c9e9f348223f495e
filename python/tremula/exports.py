"""`tremula.export` and `tremula.load`. PyTorch loads only when they are called."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tremula.torch.state.loaded import Export

FileName = str | os.PathLike[str]


def export(
    function: Callable[..., Any],
    path: FileName,
    /,
    *args: Any,
    dynamic_shapes: Any = None,
    **kwargs: Any,
) -> Any:
    """Calls the function or module, and writes what it does, with all its state, to a file.

    The call is a real one, whose result is returned. The file holds the state after it.
    `dynamic_shapes` declares the axes that vary, as for `torch.export`:
    `{"x": {0: torch.export.Dim("batch", max=64)}}`.
    """
    from tremula.torch.compile.exporting import exporter

    return exporter.export(function, Path(path), args, kwargs, dynamic_shapes)


def load(path: FileName) -> Export:
    """Opens a file of `tremula.export` or PopTorch. It unpickles nothing."""
    from tremula.torch.state.loaded import Export

    return Export(path)
