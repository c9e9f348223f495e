"""Runs one program twice, plain and with `tremula.compile`, and compares all that it shows."""

from collections import deque

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import tremula


def network(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def batch(samples=6):
    return torch.randn(samples, 4), torch.randn(samples, 3)


def frozen(value):
    """A copy that later calls cannot change."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().clone()
        return {"data": dense, "requires_grad": value.requires_grad, "sparse": value.is_sparse}
    if isinstance(value, np.float32):
        return {"type": np.float32, "value": float(value)}
    if isinstance(value, np.ndarray):
        return frozen(torch.tensor(value))
    if isinstance(value, nn.Module):
        grads = {name: p.grad for name, p in value.named_parameters()}
        return frozen([dict(value.state_dict()), grads])
    if isinstance(value, torch.optim.Optimizer):
        return frozen(value.state_dict())
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, tuple | list | deque):
        return [frozen(item) for item in value]
    return {"type": type(value), "value": value}


def assert_same(got, wanted, tolerance=1e-4, where=""):
    if isinstance(wanted, dict | list):
        assert len(got) == len(wanted), where
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_same(got[key], wanted[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(wanted, torch.Tensor | float):
        assert_close(
            got,
            wanted,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text: f"{where}: {text}",
        )
    else:
        assert got == wanted, f"{where}: {got} is not {wanted}"


def run_twins(program, strict=True, tolerance=1e-4):
    """`program(wrap)` is a generator of what it sees. Gives the facts of what it wrapped last."""
    wrapped = []

    def compiled(function):
        wrapped.append(tremula.compile(function, strict=strict))
        return wrapped[-1]

    seen = []
    for wrap in (lambda function: function, compiled):
        torch.manual_seed(0)
        seen.append([frozen(x) for x in program(wrap)])
    assert seen[0]
    assert_same(seen[1], seen[0], tolerance)
    return tremula.inspect(wrapped[-1])


def assert_compiles(program, programs=1, eager_calls=3, tolerance=1e-4):
    facts = run_twins(program, tolerance=tolerance)
    assert facts.fallback_ops == []
    assert 1 <= facts.compilations <= programs, facts
    assert facts.eager_calls <= eager_calls, facts
    return facts


def changed_twice(function, change):
    """A program that changes something once the function is compiled."""

    def program(wrap):
        compiled = wrap(function)
        for value in (2, 3, 5):
            change(value)
            for _ in range(5):
                yield compiled(torch.arange(1.0, 5))

    return program
