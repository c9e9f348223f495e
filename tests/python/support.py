"""Small models, and training in eager PyTorch to compare with."""

import contextlib
import copy
import logging

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import poptorch
import tremula


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class WithLoss(nn.Module):
    def __init__(self, net, loss=F.mse_loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, x, y):
        out = self.net(x)
        return out, self.loss(out, y)


def linear_model(inputs=4, outputs=3):
    return WithLoss(nn.Linear(inputs, outputs))


def linear_batch(samples=2):
    return torch.randn(samples, 4), torch.randn(samples, 3)


def options(iterations=1, accumulation=1, replicas=1, outputs=poptorch.OutputMode.All, period=None):
    opts = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    opts.Training.gradientAccumulation(accumulation)
    return opts.outputMode(outputs, period)


def infer(function, *args, opts=None):
    module = function if isinstance(function, nn.Module) else Function(function)
    return poptorch.inferenceModel(module, opts)(*args)


@contextlib.contextmanager
def logged():
    """The messages that Tremula logs meanwhile."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    poptorch.logger.addHandler(handler)
    try:
        yield messages
    finally:
        poptorch.logger.removeHandler(handler)


def joined(results):
    """Micro-batches' results, as a call returns them."""
    if len(results) == 1:
        return results[0]
    return pytree.tree_map(lambda *parts: torch.cat(torch.atleast_1d(parts)), *results)


class EagerTrainer:
    """One call's work, a micro-batch at a time. The model's last output is its loss."""

    def __init__(
        self, model, optimizer, iterations=1, accumulation=1, replicas=1, mean=True, constants=()
    ):
        self.model, self.optimizer, self.constants = model, optimizer, constants
        self.iterations, self.per_update = iterations, accumulation * replicas
        self.scale = 1 / self.per_update if mean else 1
        own = dict(model.named_buffers())
        self.buffers = [own] + [copy.deepcopy(own) for _ in range(replicas - 1)]

    def __call__(self, *batch):
        """The outputs of each micro-batch."""
        results = []
        pieces = zip(*(x.chunk(self.iterations * self.per_update) for x in batch))
        for number, piece in enumerate(pieces):
            buffers = self.buffers[number % len(self.buffers)]
            outputs = torch.func.functional_call(self.model, buffers, (*piece, *self.constants))
            results.append(pytree.tree_map(torch.detach, outputs))
            if not self.optimizer:
                continue
            if outputs[-1].requires_grad:
                outputs[-1].sum().backward()
            if (number + 1) % self.per_update == 0:
                for parameter in (p for p in self.model.parameters() if p.grad is not None):
                    parameter.grad *= self.scale
                self.optimizer.step()
                self.optimizer.zero_grad()
        return results


def assert_same_state(model, reference, tolerance=1e-5):
    assert_close(model.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance)


def assert_trains_like_eager(
    model, batch, counts=(1, 1, 1), optimizer=None, calls=2, tolerance=1e-4, fallbacks=(), opts=None
):
    optimizer = optimizer or (lambda parameters: torch.optim.SGD(parameters, lr=0.05))
    reference = copy.deepcopy(model)
    eager = EagerTrainer(reference, optimizer(reference.parameters()), *counts)
    trainer = poptorch.trainingModel(model, opts or options(*counts), optimizer(model.parameters()))
    for _ in range(calls):
        assert_close(trainer(*batch), joined(eager(*batch)), rtol=tolerance, atol=tolerance)
    assert_same_state(model, reference, tolerance)
    assert tremula.inspect(trainer).fallback_ops == list(fallbacks)
    return trainer
