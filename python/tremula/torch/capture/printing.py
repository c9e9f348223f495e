"""Printing a tensor while the program runs."""

import sys
from typing import Any

import numpy as np
import torch

from tremula.torch.capture.active import active

NAME = "tremula.print"


def print_now(x: torch.Tensor, title: str, style: dict[str, Any]) -> None:
    options = dict(style)
    brackets, number_format = options.pop("brackets"), options.pop("number_format")
    text = np.array2string(
        x.numpy(), formatter={"float": lambda n: format(n, number_format)}, **options
    )
    print(f"{title}:" if title else "", text.translate(dict(zip(b"[]", brackets))), file=sys.stderr)


class Print(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, title: str, style: dict[str, Any], with_gradient: bool
    ) -> torch.Tensor:
        context.gradient_settings = (f"{title}_gradient", style) if with_gradient else None
        active.require_tracer().call_host(NAME, print_now, (x, title, style), {}, [])
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        if context.gradient_settings:
            active.require_tracer().call_host(
                NAME, print_now, (gradient, *context.gradient_settings), {}, []
            )
        return gradient, None, None, None
