"""When a program is worth compiling, and that it goes with its module."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tremula
from twins import assert_compiles

X = torch.arange(1.0, 5)


def test_a_compiled_layer_can_be_parametrized_and_is_freed():
    layer = nn.utils.parametrizations.weight_norm(tremula.compile(nn.Linear(4, 4), strict=True))
    for _ in range(4):
        torch.testing.assert_close(layer(X), F.linear(X, layer.weight, layer.bias))
    assert tremula.inspect(layer).eager_calls == 2
    bias = weakref.ref(layer.bias)
    del layer
    gc.collect(), gc.collect()
    assert bias() is None


def test_a_value_that_lasts_a_few_calls_is_not_compiled_each_time():
    dropout = tremula.compile(nn.Dropout())
    for number in range(150):
        dropout.p = 0.1 + number // 5 * 0.01
        dropout(X)
    assert tremula.inspect(dropout).compilations == 10


def test_a_value_that_changes_now_and_then_gets_no_warning():
    def program(wrap):
        function = wrap(lambda x, text: x * len(text))
        return (function(X, "a" * (number // 4)) for number in range(32))

    assert_compiles(program, programs=8, eager_calls=16)


@pytest.mark.parametrize(
    "keep", [lambda grad: grad, torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_a_large_gradient_takes_the_last_ones_memory_unless_that_is_kept(keep):
    layer, kept, addresses = nn.Linear(256, 256), [], []
    step = tremula.compile(lambda x: layer(x).sum().backward(), strict=True)
    for k in range(10):
        step(torch.full((2, 256), float(k)))
        addresses.append(layer.weight.grad.data_ptr())
        if k >= 7:
            kept.append(keep(layer.weight.grad))
        layer.zero_grad()
        kept.append(torch.ones(256, 256) * 2 * k)  # which would take memory that was given away
    assert len(set(addresses[4:8])) == 1 and len(set(addresses[7:])) == 3
    values = [torch.empty(0).set_(x) if isinstance(x, torch.UntypedStorage) else x for x in kept]
    assert [set(x.flatten().tolist()) for x in values[7:]] == [{2 * k} for k in (7, 7, 8, 8, 9, 9)]
