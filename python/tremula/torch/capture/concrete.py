"""Real tensors in the middle of a capture."""

import contextlib
from collections.abc import Iterator

import torch
from torch.utils import _python_dispatch


@contextlib.contextmanager
def concrete() -> Iterator[None]:
    """Steps outside the capture, to work on real tensors."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield
