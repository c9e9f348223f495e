"""Loops, branches and calls to the host, inside `forward`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from poptorch._checks import expect
from poptorch._step import context
from tremula.errors import Error, located, strict
from tremula.torch.capture import control
from tremula.torch.capture.active import active
from tremula.torch.capture.printing import Print
from tremula.torch.private import concrete

Tensors = list[torch.Tensor]


def _expect_tensor_list(name: str, inputs: Any) -> None:
    if not isinstance(inputs, list) or not all(isinstance(x, torch.Tensor) for x in inputs):
        raise ValueError(
            located(
                f"{name} must be a list of tensors, not {type(inputs).__name__}. Write [x] for one."
            )
        )


def _by_value(body: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Tensors:
    results = body(*(x.clone() for x in inputs))
    return list(results) if isinstance(results, list | tuple) else [results]


def _needs_gradients() -> bool:
    return active.tracer is not None and torch.is_grad_enabled()


def for_loop(count: int, body: Callable[..., Any], inputs: Tensors) -> Tensors:
    """Runs `inputs = body(*inputs)` so many times. In training the loop is unrolled."""
    _expect_tensor_list("The loop's inputs", inputs)
    expect(
        isinstance(count, int) and count >= 0, f"A loop's count is a whole number, not {count!r}."
    )
    if _needs_gradients() and strict():
        raise Error(
            "On IPUs, for_loop cannot be trained through. Use a Python loop, or unset "
            "TREMULA_STRICT."
        )
    if active.tracer and count and not _needs_gradients():
        return control.scan(lambda carried, _: (_by_value(body, carried), []), inputs, count=count)[
            0
        ]
    for _ in range(count):
        inputs = _by_value(body, inputs)
    return list(inputs)


def cond(
    condition: torch.Tensor,
    then_body: Callable[..., Any],
    then_inps: Tensors,
    else_body: Callable[..., Any],
    else_inps: Tensors,
) -> Tensors:
    """Both branches are compiled, and one runs."""
    _expect_tensor_list("then_inps", then_inps)
    _expect_tensor_list("else_inps", else_inps)
    if not active.tracer or not isinstance(condition, torch.Tensor):
        return _by_value(then_body, then_inps) if condition else _by_value(else_body, else_inps)
    if condition.numel() != 1:
        raise Error(
            f"The condition has {condition.numel()} elements. Reduce it to one, or use torch.where."
        )
    if _needs_gradients():
        raise Error("cond has no gradient. Use torch.where, or call it under torch.no_grad().")
    return control.choose(
        condition, lambda: _by_value(then_body, then_inps), lambda: _by_value(else_body, else_inps)
    )


class CPU:
    """Calls a Python function in the middle of the program, each time that runs.

    While compiling, it is called once with zeros, to learn its results' shapes.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function, self._name = layer_to_call, ID
        self.inputs: Tensors = []
        self.outputs: Tensors = []
        self.in_shapes: list[torch.Size] = []
        self.out_shapes: list[torch.Size] = []

    def execute(self) -> None:
        """Calls the function on `inputs`, and keeps its results in `outputs`."""
        self.outputs = _by_value(self._function, self.inputs)

    def registerPersistentData(self) -> None:
        self.inputs = [torch.zeros(shape) for shape in self.in_shapes]
        self.outputs = [torch.zeros(shape) for shape in self.out_shapes]

    def __call__(self, *inputs: torch.Tensor, **kwargs: Any) -> Any:
        tracer = active.tracer
        if not tracer:
            return self._function(*inputs, **kwargs)
        if kwargs or not all(isinstance(x, torch.Tensor) for x in inputs):
            raise Error(
                f"The CPU op '{self._name}' takes tensors, by position. Bind anything else with "
                "functools.partial."
            )
        if _needs_gradients() and any(x.requires_grad for x in inputs):
            raise Error(
                f"The CPU op '{self._name}' has no gradient. Detach its inputs, or use an "
                "inference model."
            )
        with concrete(), context.suspended(), torch.no_grad():
            self.inputs = [torch.zeros(x.shape, dtype=x.dtype) for x in inputs]
            self.execute()
            if not all(isinstance(x, torch.Tensor) for x in self.outputs):
                raise Error(
                    f"The CPU op '{self._name}' must return a tensor, or a tuple or list of them."
                )
            self.in_shapes, self.out_shapes = (
                [x.shape for x in self.inputs],
                [x.shape for x in self.outputs],
            )
            results = [tracer.blank_like(x) for x in self.outputs]
        tracer.call_host(f"poptorch.CPU('{self._name}')", self._function, inputs, {}, results)
        return results[0] if len(results) == 1 else tuple(results)


def ipu_print_tensor(
    tensor: torch.Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> torch.Tensor:
    """Prints the tensor to standard error each time the program runs, and returns it."""
    letters = {"auto": "g", "fixed": "f", "scientific": "e", "none": "g"}
    if not isinstance(tensor, torch.Tensor) or float_format not in letters:
        raise Error(f"ipu_print_tensor takes a tensor, and a float_format among {list(letters)}.")
    style = {
        "threshold": summarise_threshold or tensor.numel(),
        "edgeitems": edge_items,
        "max_line_width": max_line_width or 1 << 30,
        "separator": separator,
        "brackets": (open_bracket, close_bracket),
        "number_format": f".{digits}{letters[float_format]}",
    }
    return Print.apply(tensor, title, style, print_gradient) if active.tracer else tensor
