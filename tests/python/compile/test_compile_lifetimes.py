"""When a program is worth compiling, and that it goes with its module."""

import gc
import weakref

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
