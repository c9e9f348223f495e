"""Automatic casts, as in SDK 2.1 to 3.0."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from poptorch._checks import expect
from poptorch._step.context import context

_FUNCTION_OF_LAYER = {
    nn.Linear: F.linear,
    nn.Conv1d: F.conv1d,
    nn.Conv2d: F.conv2d,
    nn.Conv3d: F.conv3d,
    nn.ConvTranspose1d: F.conv_transpose1d,
    nn.ConvTranspose2d: F.conv_transpose2d,
    nn.ConvTranspose3d: F.conv_transpose3d,
    nn.BatchNorm1d: F.batch_norm,
    nn.BatchNorm2d: F.batch_norm,
    nn.BatchNorm3d: F.batch_norm,
    nn.LayerNorm: F.layer_norm,
    nn.GroupNorm: F.group_norm,
}

default_fp16 = [
    F.linear,
    F.conv1d,
    F.conv2d,
    F.conv3d,
    torch.mm,
    torch.bmm,
    torch.matmul,
    torch.addmm,
]
default_fp32: list[Any] = [F.batch_norm]
default_promote: list[Any] = []
default_demote: list[Any] = []


class Policy:
    """Which functions or layers get half or float inputs, or the wider or narrower of a mix."""

    def __init__(
        self,
        fp16: Iterable[Any] | None = None,
        fp32: Iterable[Any] | None = None,
        promote: Iterable[Any] | None = None,
        demote: Iterable[Any] | None = None,
    ) -> None:
        self.fp16, self.fp32, self.promote, self.demote = (
            list(x or ()) for x in (fp16, fp32, promote, demote)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Policy":
        return Policy(self.fp16, self.fp32, self.promote, self.demote)

    def __repr__(self) -> str:
        return f"Policy({len(self._rules())} rules)"

    def _rules(self) -> dict[Any, str]:
        rules = {}
        for rule in ("fp16", "fp32", "promote", "demote"):
            for entry in getattr(self, rule):
                function = _FUNCTION_OF_LAYER.get(entry, entry)
                expect(
                    not isinstance(function, type),
                    f"A policy cannot name {function}. Name the function that it calls.",
                )
                rules[function] = rules[getattr(torch.Tensor, function.__name__, function)] = rule
        return rules


default = Policy(default_fp16, default_fp32, default_promote, default_demote)


class autocast(contextlib.ContextDecorator):
    """Applies the options' policy within its scope, while a model is compiled."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(context.autocasting)
        context.autocasting = self.enabled

    def __exit__(self, *error: object) -> None:
        context.autocasting = self._outer.pop()
