"""A second derivative through a compiled call, which needs PyTorch's own graph of it after all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tremula.errors import Error
from tremula.torch.compile.autograd.backward import Gradients
from tremula.torch.compile.autograd.gradients import depend_on_each_other, without_hooks
from tremula.torch.compile.variant import Variant
from tremula.torch.effects.templates import tensors_within
from tremula.torch.private import pytree

_CANNOT = (
    "This backward pass needs a graph of its own (create_graph=True), but the compiled call that "
    "it goes through cannot be made again. Later calls run in PyTorch, so repeat the step; or "
    "compile the function that calls backward()."
)


def differentiate_in_pytorch(
    function: Callable[..., Any],
    arguments: Any,
    variant: Variant,
    results: Sequence[torch.Tensor],
    sources: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    random_states: Sequence[tuple[torch.Generator, torch.Tensor]],
    gradients: Gradients,
) -> Gradients:
    """Makes the call again, and undoes its effects."""
    places = [p for p, gradient in zip(variant.in_result, gradients) if gradient is not None]
    with torch.enable_grad():
        gates = {
            id(x): x.view_as(x)
            for x in pytree.tree_leaves(arguments)
            if any(x is s for s in sources)
        }
    args, kwargs = pytree.tree_map(lambda x: gates.get(id(x), x), arguments)
    sources = [gates.get(id(x), x) for x in sources]
    if variant.has_python_effects or None in places or depend_on_each_other(sources):
        raise Error(_CANNOT)
    contents = [x.detach().clone() for x in written]
    now = [(generator, generator.get_state()) for generator, _ in random_states]
    try:
        for generator, state in random_states:
            generator.set_state(state)
        with torch.enable_grad():
            tensors = list(tensors_within(function(*args, **kwargs)))
    finally:
        for generator, state in now:
            generator.set_state(state)
        for tensor, content in zip(written, contents):
            tensor.data.copy_(content)
    outputs = [tensors[p] for p in places if p is not None]
    for output, first in zip(outputs, (x for x, g in zip(results, gradients) if g is not None)):
        tolerance = 1e3 * torch.finfo(first.dtype).eps
        if (
            output.shape != first.shape
            or (output - first).norm() > min(tolerance, 0.05) * first.norm()
        ):
            raise Error(_CANNOT)
    with without_hooks(sources):
        given = [x for x in gradients if x is not None]
        return torch.autograd.grad(
            outputs, sources, given, create_graph=torch.is_grad_enabled(), allow_unused=True
        )
