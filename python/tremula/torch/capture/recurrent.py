"""RNN, GRU and LSTM layers as loops, so that a long sequence compiles as fast as a short one.

Only the product with the hidden state is in the loop. The input's product, and the gradients of
both weights, are each one large contraction outside it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tremula.torch.capture.control import Body, Tensors, plain_scan, scan


class _Plain:
    """A cell takes the two products and the state. It gives the new state and what it must keep.

    Backward gives the gradients of the products (once, if they are equal), and of the old state
    apart from the hidden product.
    """

    def __init__(self, tanh: bool) -> None:
        self._tanh = tanh

    def forward(
        self, from_input: Tensor, from_hidden: Tensor, state: Tensors
    ) -> tuple[Tensors, Tensors]:
        hidden = (torch.tanh if self._tanh else torch.relu)(from_input + from_hidden)
        return [hidden], [hidden]

    def backward(self, gradients: Tensors, kept: Tensors, state: Tensors) -> tuple[Tensors, Any]:
        slope = 1 - kept[0] * kept[0] if self._tanh else kept[0] > 0
        return [gradients[0] * slope], [0]


class _Lstm:
    def forward(
        self, from_input: Tensor, from_hidden: Tensor, state: Tensors
    ) -> tuple[Tensors, Tensors]:
        i, f, g, o = (from_input + from_hidden).chunk(4, -1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        memory = f * state[1] + i * g
        shown = memory.tanh()
        return [o * shown, memory], [i, f, g, o, shown]

    def backward(self, gradients: Tensors, kept: Tensors, state: Tensors) -> tuple[Tensors, Any]:
        i, f, g, o, shown = kept
        memory = gradients[1] + gradients[0] * o * (1 - shown * shown)
        gates = [
            memory * g * i * (1 - i),
            memory * state[1] * f * (1 - f),
            memory * i * (1 - g * g),
            gradients[0] * shown * o * (1 - o),
        ]
        return [torch.cat(gates, -1)], [0, memory * f]


class _Gru:
    def forward(
        self, from_input: Tensor, from_hidden: Tensor, state: Tensors
    ) -> tuple[Tensors, Tensors]:
        x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
        new = (x[2] + reset * h[2]).tanh()
        return [new + update * (state[0] - new)], [reset, update, new, h[2]]

    def backward(self, gradients: Tensors, kept: Tensors, state: Tensors) -> tuple[Tensors, Any]:
        reset, update, new, recalled = kept
        to_new = gradients[0] * (1 - update) * (1 - new * new)
        gates = [
            to_new * recalled * reset * (1 - reset),
            gradients[0] * (state[0] - new) * update * (1 - update),
        ]
        products = [torch.cat([*gates, last], -1) for last in (to_new, to_new * reset)]
        return products, [gradients[0] * update]


def _by_sample(steps: Tensor) -> Tensor:
    """A product merges the first two axes, and only the outer can still be cut into tiles."""
    return steps.transpose(0, 1)


def _stepper(cell: Any, weight: Tensor, bias: Tensor | None) -> Body:
    def step(state: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        new, kept = cell.forward(row[0], F.linear(state[0], weight, bias), state)
        return new, [new[0], *state, *kept]

    return step


def _unrolled_gradients(context: Any, inputs: Any, gradients: Tensors) -> list[Tensor | None]:
    """For a second derivative, which a loop lacks."""
    # Views of their own, or a state that came from the same weight would count it twice.
    own: list[Any] = [x if x is None else x.view_as(x) for x in inputs]
    products, weight, bias, *state = own
    step = _stepper(context.cell, weight, bias)
    last, (hidden, *_) = plain_scan(step, state, [products], context.reverse)
    needed = context.needs_input_grad[2:]
    sources = list(itertools.compress(own, needed))
    found = iter(torch.autograd.grad([hidden, *last], sources, gradients, create_graph=True))
    return [next(found) if is_needed else None for is_needed in needed]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        cell: Any,
        reverse: bool,
        products: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *state: Tensor,
    ) -> Any:
        step = _stepper(cell, weight, bias)
        last, (hidden, *history) = scan(step, state, [products], reverse)
        context.cell, context.reverse, context.states = cell, reverse, len(state)
        context.save_for_backward(products, weight, bias, *state, *history)
        return hidden, *last

    @staticmethod
    def backward(context: Any, to_hidden: Tensor, *to_last: Tensor) -> Any:
        saved = context.saved_tensors
        inputs, history = saved[: 3 + context.states], saved[3 + context.states :]
        if torch.is_grad_enabled():
            return None, None, *_unrolled_gradients(context, inputs, [to_hidden, *to_last])
        weight = inputs[1]

        def step(gradients: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
            state, kept = row[1 : 1 + len(gradients)], row[1 + len(gradients) :]
            products, old = context.cell.backward(
                [gradients[0] + row[0], *gradients[1:]], kept, state
            )
            return [products[-1] @ weight + old[0], *old[1:]], products

        to_state, products = scan(step, to_last, [to_hidden, *history], not context.reverse)
        to_weight = _by_sample(products[-1]).flatten(0, 1).T @ _by_sample(history[0]).flatten(0, 1)
        to_bias = products[-1].sum((0, 1)) if context.needs_input_grad[4] else None
        return None, None, products[0], to_weight, to_bias, *to_state


def _layers(cell: Any) -> Callable[..., Any]:
    def run(
        x: Tensor,
        initial: Any,
        weights: Tensors,
        has_bias: bool,
        layers: int,
        dropout: float,
        training: bool,
        both_ways: bool,
        batch_first: bool,
    ) -> Any:
        states = [initial] if isinstance(initial, Tensor) else initial
        # Packed sequences have other arguments, and projections more weights. PyTorch unrolls both.
        per_direction = 4 if has_bias is True else 2
        if not isinstance(has_bias, bool) or len(weights) != len(states[0]) * per_direction:
            return NotImplemented
        dtype, exact = x.dtype, torch.promote_types(x.dtype, torch.float32)
        x, finals = (x.transpose(0, 1) if batch_first else x).to(exact), []
        for layer in range(layers):
            if layer:
                x = F.dropout(x, dropout, training)
            outputs = []
            for direction in range(1 + both_ways):
                n = layer * (1 + both_ways) + direction
                own = [w.to(exact) for w in weights[n * per_direction : (n + 1) * per_direction]]
                biases: list[Any] = own[2:] if has_bias else [None] * 2
                products = _by_sample(F.linear(_by_sample(x), own[0], biases[0]))
                output, *last = _Recurrence.apply(
                    cell,
                    direction == 1,
                    products,
                    own[1],
                    biases[1],
                    *(s[n].to(exact) for s in states),
                )
                outputs.append(output)
                finals.append(last)
            x = torch.cat(outputs, -1)
        x = x.transpose(0, 1) if batch_first else x
        return x.to(dtype), *(torch.stack(parts).to(dtype) for parts in zip(*finals))

    return run


RECURRENT_LAYERS: dict[Any, Callable[..., Any]] = {
    torch.lstm: _layers(_Lstm()),
    torch.gru: _layers(_Gru()),
    torch.rnn_tanh: _layers(_Plain(tanh=True)),
    torch.rnn_relu: _layers(_Plain(tanh=False)),
}
