"""Training steps as people write them in plain PyTorch."""

import copy
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Step(NamedTuple):
    function: Callable[..., Tensor]
    batch: tuple[Tensor, ...]
    model: nn.Module


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    pairs = [(nn.Linear(*sizes), activation()) for sizes in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


def training(model: nn.Module, loss_of: Callable[..., Tensor], fused: bool, *batch: Tensor) -> Step:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=fused)

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Step(step, batch, model)


def dqn(fused: bool) -> Step:
    q = perceptron(8, 128, 128, 4)
    target = copy.deepcopy(q).requires_grad_(False)

    def loss(seen: Tensor, action: Tensor, reward: Tensor, following: Tensor) -> Tensor:
        goal = reward + 0.99 * target(following).amax(1)
        return F.mse_loss(q(seen).gather(1, action[:, None])[:, 0], goal)

    batch = torch.randn(64, 8), torch.randint(4, (64,)), torch.randn(64), torch.randn(64, 8)
    return training(q, loss, fused, *batch)


def poisson(fused: bool) -> Step:
    """A physics-informed network, whose loss holds its second derivative."""
    net = perceptron(1, 48, 48, 48, 1, activation=nn.Tanh)

    def loss(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + x.sin()).square().mean()

    return training(net, loss, fused, torch.rand(1024, 1))


def vae(fused: bool) -> Step:
    encoder, decoder = perceptron(784, 400, 40), perceptron(20, 400, 784)

    def loss(x: Tensor) -> Tensor:
        mean, log_variance = encoder(x).chunk(2, 1)
        guess = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (F.binary_cross_entropy_with_logits(guess, x, reduction="sum") + divergence) / len(x)

    return training(nn.ModuleList([encoder, decoder]), loss, fused, torch.rand(128, 784))


def maml(fused: bool) -> Step:
    """Learns through one step of learning, on each of several tasks."""
    net = perceptron(1, 40, 40, 1)

    def error(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(torch.func.functional_call(net, weights, x), y)

    def adapted_error(x: Tensor, y: Tensor) -> Tensor:
        weights: dict[str, Tensor] = dict(net.named_parameters())
        slopes = torch.func.grad(error)(weights, x[:10], y[:10])
        return error({name: w - 0.01 * slopes[name] for name, w in weights.items()}, x[10:], y[10:])

    x = torch.randn(16, 20, 1)
    return training(net, lambda *tasks: torch.vmap(adapted_error)(*tasks).mean(), fused, x, x.sin())


def cnn(fused: bool) -> Step:
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in itertools.pairwise([3, 32, 64, 128])
    ]
    net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2048, 10))
    batch = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return training(net, lambda x, y: F.cross_entropy(net(x), y), fused, *batch)


def language_model(body: nn.Module, read: Callable[[Tensor], Tensor], fused: bool) -> Step:
    table, head = nn.Embedding(256, 128), nn.Linear(128, 256)

    def loss(text: Tensor) -> Tensor:
        return F.cross_entropy(head(read(table(text[:, :-1]))).flatten(0, 1), text[:, 1:].flatten())

    return training(nn.ModuleList([table, body, head]), loss, fused, torch.randint(256, (16, 49)))


def lstm(fused: bool) -> Step:
    layers = nn.LSTM(128, 128, 2, batch_first=True)
    return language_model(layers, lambda x: layers(x)[0], fused)


def transformer(fused: bool) -> Step:
    """With dropout."""
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 3)
    mask = nn.Transformer.generate_square_subsequent_mask(48)
    return language_model(layers, lambda x: layers(x, mask, is_causal=True), fused)


def wide(fused: bool) -> Step:
    """Few samples through large weights, so that memory sets the pace."""
    net = perceptron(1024, 2048, 2048, 10)
    batch = torch.randn(8, 1024), torch.randint(10, (8,))
    return training(net, lambda x, y: F.cross_entropy(net(x), y), fused, *batch)


def acting(fused: bool) -> Step:
    """No training: a policy's answer to one observation."""
    net = perceptron(64, 512, 512, 8)
    return Step(torch.no_grad()(lambda x: net(x).softmax(1)), (torch.randn(1, 64),), net)


STEPS = {f.__name__: f for f in (dqn, poisson, vae, maml, cnn, lstm, transformer, wide, acting)}
