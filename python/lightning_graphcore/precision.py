"""Number types, and the parts of the optimizer's step that the compiled program takes over."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}


class IPUPrecision:
    """16 and "16-true" cast weights and inputs. "16-mixed" keeps float32 weights."""

    _lightning_base = "plugins.Precision"
    _after_closure: Callable[..., None]

    def __init__(self, precision: int | str = 32) -> None:
        super().__init__()
        bits, _, kind = str(precision).partition("-")
        self._is_mixed = kind == "mixed" and bits.endswith("16")
        if bits not in _DTYPES or not (self._is_mixed or kind in ("", "true")):
            raise ValueError(
                f"precision={precision!r} does not work on IPUs. Use 32, 16, '16-mixed', 'bf16', "
                "'bf16-mixed' or 64."
            )
        self.precision, self._dtype = f"{bits}-{kind or 'true'}", _DTYPES[bits]

    def convert_module(self, module: torch.nn.Module) -> torch.nn.Module:
        keeps_types = self._is_mixed or self._dtype == torch.float32
        return module if keeps_types else module.to(self._dtype)

    def convert_input(self, data: Any) -> Any:
        if self._dtype == torch.float32:
            return data
        return pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(self._dtype) if x.is_floating_point() else x, data
        )

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        if not self._is_mixed:
            return contextlib.nullcontext()
        return torch.autocast("cpu", self._dtype, cache_enabled=False)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """The step has done that already."""

    def optimizer_step(
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        # The closure also updates the weights, so what shapes the update comes first.
        self._after_closure(model, optimizer)
        return closure()

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        getattr(optimizer, "optimizer", optimizer).max_grad_norm = clip_val

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        getattr(optimizer, "optimizer", optimizer)._max_grad_value = clip_val
