"""Drives a random step through changing sizes, compiled and plain.

The first sizes are misleadingly alike: close together, all even, or equal to each other. The later
ones lie anywhere, so a formula that only happened to fit them gives a wrong result.
"""

import math
import random
import warnings

import torch
from torch import nn
from torch.nn import functional as F

import tremula
from twins import assert_same, frozen

WIDTH = 4
TABLE = torch.linspace(-1, 1, 24 * WIDTH, dtype=torch.float64).view(24, WIDTH)


def as_image(function):
    return lambda h, *_: function(h.T[None])[0].T


def written_through_a_mask(h, y, m):
    out, mask = h.clone(), h[:, 0] > 0
    out[mask] = m.linear(h[mask])
    return out


def written_at_the_end(h, y, m):
    out = h.clone()
    out[-2:] = y[0]
    out[: len(h) // 3] *= 2
    return out


def pooled_by_group(h, y, m):
    groups = torch.arange(len(h)) // 3
    return h.new_zeros(int(groups.max()) + 1, WIDTH).index_add(0, groups, h)


def passed_along_edges(h, y, m):
    ends = (y[:, :2].abs() * 100).long() % len(h)
    return h.index_add(0, ends[:, 0], h[ends[:, 1]])


# Each takes rows, the other argument's rows and the model, and gives rows.
LAYERS = [
    lambda h, y, m: m.linear(h).tanh(),
    lambda h, y, m: m.norm(h),
    lambda h, y, m: m.recurrent(h)[0],
    lambda h, y, m: m.convolution(h.T[None])[0].T,
    lambda h, y, m: m.strided(h.T[None])[0].T,
    lambda h, y, m: m.transposed(h.T[None])[0].T,
    as_image(lambda h: F.max_pool1d(h, 2)),
    as_image(lambda h: F.max_pool1d(h, 3, 2, 1, ceil_mode=True)),
    as_image(lambda h: F.avg_pool1d(h, 3, 3, 1)),
    as_image(lambda h: F.adaptive_avg_pool1d(h, 1)),
    as_image(lambda h: F.adaptive_avg_pool1d(h, 3)),
    as_image(lambda h: F.interpolate(h, scale_factor=2)),
    as_image(lambda h: F.interpolate(h, scale_factor=0.5, mode="linear")),
    as_image(lambda h: F.pad(h, (3, 2), mode="reflect")),
    lambda h, y, m: F.pad(h, (0, 0, 1, -len(h) % 4)),
    lambda h, y, m: F.dropout(h, 0.3) + 0.1 * torch.randn_like(h),
    lambda h, y, m: h[:12],
    lambda h, y, m: h[-12:],
    lambda h, y, m: h[3:],
    lambda h, y, m: h[1:] - h[:-1],
    lambda h, y, m: h[::2],
    lambda h, y, m: h[1::16],
    lambda h, y, m: h[: len(y)],
    lambda h, y, m: h[len(h) // 2 :] + h[7],
    lambda h, y, m: h + TABLE[: len(h)],
    lambda h, y, m: h.flip(0) + h.roll(3, 0),
    lambda h, y, m: h.chunk(3)[-1],
    lambda h, y, m: h.split(16)[-1],
    lambda h, y, m: h.unfold(0, 3, 2).mean(-1),
    lambda h, y, m: h.view(-1, 2, WIDTH).sum(1),
    lambda h, y, m: h.reshape(WIDTH, -1).T,
    lambda h, y, m: h[:, None].squeeze().reshape(-1, WIDTH).cumsum(0),
    lambda h, y, m: h.repeat(2, 1),
    lambda h, y, m: torch.cat([h, y]),
    lambda h, y, m: torch.cat([y[:2], h, y]).log_softmax(0),
    lambda h, y, m: h + y,
    lambda h, y, m: (h[:, None] * y).flatten(0, 1)[::5],
    lambda h, y, m: (h @ y.T).softmax(-1) @ y,
    lambda h, y, m: (h @ y.T).diagonal()[:, None] * h[0],
    lambda h, y, m: F.scaled_dot_product_attention(h[None], h[None], h[None], is_causal=True)[0],
    lambda h, y, m: (h - h.mean(0)) / (1 + h.var(0)),
    lambda h, y, m: h - h.amax(0) + h.argmax(0),
    lambda h, y, m: h.sort(0, descending=True)[0],
    lambda h, y, m: h.topk(min(5, len(h)), 0)[0],
    lambda h, y, m: h / math.sqrt(len(y)) + len(h) % 3,
    lambda h, y, m: h * (2 if len(h) > 14 else 3),
    lambda h, y, m: h * (2 if h.shape == y.shape else 3),
    lambda h, y, m: h * sum(range(len(y) // 8)),
    lambda h, y, m: h * torch.linspace(0, 1, len(h), dtype=h.dtype)[:, None],
    lambda h, y, m: h + torch.arange(0, len(h), 16).sum(),
    lambda h, y, m: h[h[:, 0] > 0],
    lambda h, y, m: h[h[:, 1] > 1.2],
    lambda h, y, m: h[(h[:, 2] > 0).nonzero().squeeze()].reshape(-1, WIDTH),
    lambda h, y, m: h.repeat_interleave((h[:, 0].abs() * 2).long().clamp(max=3), 0),
    lambda h, y, m: h + (h * 2).long().unique().numel(),
    written_through_a_mask,
    written_at_the_end,
    pooled_by_group,
    passed_along_edges,
]


def _model():
    model = nn.Module()
    model.linear, model.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, eps=0.1)
    model.recurrent, model.convolution = nn.GRU(WIDTH, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
    model.strided = nn.Conv1d(WIDTH, WIDTH, 3, stride=8)
    model.transposed = nn.ConvTranspose1d(WIDTH, WIDTH, 3, stride=2)
    return model.double()


def _sizes(choices):
    start, step = choices.choice([4, 9, 16, 30]), choices.choice([1, 1, 2, 4])
    near = [start + step * k for k in choices.sample(range(10), 10)]
    other = choices.choice([near, near[::-1], [6] * 10, [2 * n + 1 for n in near]])
    yield from zip(near, other)
    for _ in range(16):
        n = choices.choice([0, 1, 2, 3, WIDTH, *choices.sample(range(5, 70), 10)])
        yield n, choices.choice([n, 6, 6, 2 * n + 1, choices.randrange(30)])


def _seen_by(seed, wrap):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    model, layers = _model(), choices.sample(LAYERS, choices.randint(1, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    form = choices.choice(["step", "step", "inference", "forward"])

    @wrap
    def call(x, y):
        h = model.linear(x)
        for layer in layers:
            h = layer(h, y, model)
        if form == "step":
            h.sin().sum().backward()
        return h if form == "forward" else h.detach(), h.shape

    seen = []
    for n, m in _sizes(choices):
        x, y = (torch.randn(rows, WIDTH, dtype=torch.float64) for rows in (n, m))
        try:
            with torch.set_grad_enabled(form != "inference"):
                h, shape = call(x, y)
            if form == "forward":
                h.sin().sum().backward()
            seen.append(frozen((n, m, h, shape, model)))
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            seen.append([n, m, type(error), str(error)])
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return seen, call, f"{form} of {[LAYERS.index(layer) for layer in layers]}: "


def check_sequence(seed):
    """Gives the facts of the compiled twin, and the number of its compiled calls."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wanted, _, name = _seen_by(seed, lambda function: function)
        got, call, _ = _seen_by(seed, tremula.compile)
    assert_same(got, wanted, 1e-6, name)
    obstacles = [x.obstacle for x in (*call._cases, call._sampler) if x]
    assert "a bug" not in str(obstacles), name
    return tremula.inspect(call), call._compiled_calls
