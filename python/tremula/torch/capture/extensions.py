"""Operators of C++ extensions that bypass the dispatcher, and so cannot run on fake tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.capture.segments import TORCH_SCATTER
from tremula.torch.fallback import ExtensionCall, tensors_in, warn_of_fallback
from tremula.torch.private import pytree


def replacement_for(function: Any) -> Callable[..., Any] | None:
    name = private.opaque_operator(function) if isinstance(function, private.OPERATORS) else None
    return functools.partial(_call, name, function) if name else None


def _call(name: str, function: Any, *args: Any, **kwargs: Any) -> Any:
    if name in TORCH_SCATTER:
        return TORCH_SCATTER[name](*args, **kwargs)
    tracer, tensors = active.tracer, tensors_in((args, kwargs))
    assert tracer
    warn_of_fallback(name, None, tracer.host_ops)

    def stand_in(x: Tensor) -> Tensor:
        data = tracer.constant_of(x)
        data = torch.zeros(x.shape, dtype=x.dtype) if data is None else data
        return data.requires_grad_(x.requires_grad)

    with private.concrete():
        zeros, named_zeros = pytree.tree_map_only(Tensor, stand_in, (args, kwargs))
        example = function(*zeros, **named_zeros)
    results = iter(_OnTheHost.apply(name, (args, kwargs), tensors_in(example), *tensors))
    return pytree.tree_map_only(Tensor, lambda _: next(results), example)


def _on_the_host(name: str, arguments: Any, examples: list[Tensor]) -> list[Tensor]:
    assert active.tracer
    results = [active.tracer.blank_like(x) for x in examples]
    active.tracer.call_host(name, ExtensionCall(name), arguments, {}, results)
    return results


class _OnTheHost(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, name: str, call: Any, examples: list[Tensor], *_: Tensor) -> Any:
        context.operator = name
        context.call = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), call)
        results = _on_the_host(name, call, examples)
        context.mark_non_differentiable(
            *(y for y, example in zip(results, examples) if not example.requires_grad)
        )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        needs, tensors = context.needs_input_grad[3:], tensors_in(context.call)
        wanted = [n for n, is_needed in enumerate(needs) if is_needed]
        found = iter(
            _on_the_host(
                context.operator + ExtensionCall.GRADIENT,
                (*context.call, wanted, gradients),
                [tensors[n] for n in wanted],
            )
        )
        return None, None, None, *(next(found) if is_needed else None for is_needed in needs)
