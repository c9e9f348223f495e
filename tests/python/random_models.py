"""Random models, optimizers and options, to train both in Tremula and in eager PyTorch."""

import dataclasses
import functools
import random

import torch
from torch import nn
from torch.nn import functional as F

import poptorch
from support import Function, WithLoss, options

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 32, 33, 64, 100)
MOST_ELEMENTS = 8000  # of one sample

POINTWISE = (
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.LeakyReLU, nn.Softplus),
    *(nn.Hardswish, nn.Mish, nn.ReLU6, nn.PReLU, nn.Softsign, nn.LogSigmoid),
    lambda: nn.Sequential(Function(torch.clone), nn.ReLU(inplace=True)),
    functools.partial(nn.GELU, "tanh"),
)


def _in_place_on_a_view(x):
    x = x * 2
    x[..., ::2] += 1
    x.transpose(1, -1)[..., 0].mul_(0.5)
    return x


# Each takes any tensor of samples, and one of its other axes.
FUNCTIONS = {
    "softmax": lambda x, a: x.softmax(a) * 3,
    "log_softmax": lambda x, a: x.log_softmax(a),
    "cumsum": lambda x, a: x.cumsum(a) / x.shape[a] ** 0.5,
    "flip": lambda x, a: x.flip(a),
    "roll": lambda x, a: x.roll(2, a),
    "transpose": lambda x, a: x.transpose(a, -1),
    "centre": lambda x, a: x - 0.5 * x.mean(a, keepdim=True),
    "mix samples": lambda x, a: x + 0.5 * x.mean(0) + x.roll(1, 0) * 0.25,
    "subtract max": lambda x, a: x - 0.5 * x.amax(a, keepdim=True),
    "normalise": lambda x, a: x / (x.square().mean(a, keepdim=True) + 0.1).sqrt(),
    "logsumexp": lambda x, a: x + x.logsumexp(a, keepdim=True) * 0.3,
    "every other": lambda x, a: x.movedim(a, -1)[..., ::2].movedim(-1, a),
    "repeat": lambda x, a: x.repeat_interleave(2, a),
    "pad": lambda x, a: F.pad(x, (1, 2), value=0.5),
    "gate": lambda x, a: F.glu(torch.cat([x, x.flip(a)], a), a),
    "where": lambda x, a: torch.where(x > 0.1, x, (x - 0.1).sin() + 0.1),
    "clamp": lambda x, a: x.clamp(-0.7, 0.9) ** 2,
    "select": lambda x, a: x.index_select(a, torch.tensor([0, x.shape[a] - 1, 0])),
    "sort": lambda x, a: x.sort(dim=a, stable=True).values,
    "mask": lambda x, a: x.masked_fill(torch.arange(x.shape[-1]) % 3 == 1, 0.25),
    "in place": lambda x, a: _in_place_on_a_view(x),
    "half detached": lambda x, a: x + x.detach() * 0.5,
    "gram": lambda x, a: x + (x @ x.mT).tanh() @ x / x.shape[-2],
    "checkpoint": lambda x, a: poptorch.recomputationCheckpoint(x),
}


class Named(nn.Module):
    def __init__(self, name, axis):
        super().__init__()
        self.name, self.axis = name, axis

    def forward(self, x):
        return FUNCTIONS[self.name](x, self.axis)

    def extra_repr(self):
        return f"{self.name}, {self.axis}"


class Joined(nn.Module):
    """Its input and a branch's output: added, multiplied or side by side."""

    def __init__(self, branch, how):
        super().__init__()
        self.branch, self.how = branch, how

    def forward(self, x):
        y = self.branch(x.clone())
        if x.shape == y.shape and self.how:
            return x + y if self.how == 1 else x * y.tanh()
        return torch.cat([x, y], -1) if x.shape[:-1] == y.shape[:-1] else y + x.mean()


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x)[0]


class Repeated(nn.Module):
    """Tied weights."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return self.linear(self.linear(x).tanh())


class Averaging(nn.Module):
    """A buffer that each micro-batch reads and writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        shifted = x - self.average.clone()
        self.average.lerp_(x.detach().mean(), 0.3)
        return shifted


def _convolution(r, x):
    places, channels = x.dim() - 2, x.shape[1]
    groups = r.choice([1, 1, 1, channels, 2 - channels % 2])
    settings = {"kernel_size": r.choice([1, 2, 3, 3, 3, 5]), "groups": groups}
    settings |= {"stride": r.choice([1, 1, 2]), "dilation": r.choice([1, 1, 1, 2])}
    settings |= {"padding": r.choice([0, 1, 1, 2]), "bias": r.random() < 0.7}
    features = groups * r.choice(SIZES if groups <= 2 else (1, 2))
    if r.random() < 0.2:
        return getattr(nn, f"ConvTranspose{places}d")(channels, features, **settings)
    mode = r.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"])
    return getattr(nn, f"Conv{places}d")(channels, features, padding_mode=mode, **settings)


def _pooling(r, x):
    places = x.dim() - 2
    kind = r.choice(["Max", "Avg", "AdaptiveAvg", "AdaptiveMax", "Upsample"])
    if kind == "Upsample":
        mode = r.choice(["nearest", ["linear", "bilinear", "trilinear"][places - 1]])
        return nn.Upsample(scale_factor=r.choice([2, 1.5]), mode=mode)
    layer = getattr(nn, f"{kind}Pool{places}d")
    if "Adaptive" in kind:
        return layer(r.randint(1, 4))
    return layer(r.randint(2, 3), r.randint(1, 2), r.randint(0, 1), ceil_mode=r.random() < 0.3)


def _normalisation(r, x):
    """A large epsilon, since a few nearly equal values would magnify rounding."""
    batch_norm = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][x.dim() - 2]
    return r.choice(
        [
            batch_norm(x.shape[1], 0.01),
            batch_norm(x.shape[1], 0.01, 0.3, affine=False),
            batch_norm(x.shape[1]).eval(),
            nn.LayerNorm(x.shape[r.randint(1, x.dim() - 1) :], 0.01),
            nn.GroupNorm(r.choice([1, x.shape[1]]), x.shape[1], 0.01),
            nn.RMSNorm(x.shape[-1], 0.01),
        ]
    )


def _sequence_layer(r, x):
    width = x.shape[-1]
    if r.random() < 0.5:
        heads, first = r.choice([1, 2 - width % 2]), r.random() < 0.5
        return nn.TransformerEncoderLayer(
            width, heads, r.choice(SIZES), 0.0, "gelu", 0.01, batch_first=True, norm_first=first
        )
    cell = r.choice([nn.LSTM, nn.GRU, nn.RNN])
    return Recurrent(cell(width, r.choice(SIZES), batch_first=True, bidirectional=r.random() < 0.3))


def _layer(r, x, depth):
    has_places, axis = x.dim() > 2, r.randint(1, x.dim() - 1)
    makers = [  # with their weights
        (lambda: nn.Linear(x.shape[-1], r.choice(SIZES), r.random() < 0.8), 4),
        (lambda: r.choice(POINTWISE)(), 4),
        (lambda: Named(r.choice(list(FUNCTIONS)), axis), 5),
        (lambda: _normalisation(r, x), 2),
        (lambda: _convolution(r, x), 5 * has_places),
        (lambda: _pooling(r, x), 2 * has_places),
        (lambda: _sequence_layer(r, x), 2 * (x.dim() == 3)),
        (lambda: nn.Flatten(r.randint(1, x.dim() - 1)), 0.5),
        (lambda: Joined(_layers(r, x, r.randint(1, 2), depth + 1)[0], r.randrange(3)), 2 - depth),
        (lambda: Repeated(x.shape[-1]), 0.5 * (x.shape[-1] < 100)),
        (Averaging, 0.3),
    ]
    return r.choices(*zip(*makers))[0]()


def _layers(r, x, count, depth=0):
    layers = nn.Sequential()
    while len(layers) < count:
        try:
            layer = _layer(r, x, depth)
            y = layer(x.detach().requires_grad_().clone())
            y.sum().backward()
        except (RuntimeError, ValueError, AssertionError):  # it does not suit this shape
            continue
        if 0 < y[0].numel() <= MOST_ELEMENTS and y.isfinite().all():
            layers.append(layer)
            x = y.detach()
    layers.zero_grad()
    return layers, x


def _optimizer(r):
    decay = {"weight_decay": r.choice([0, 0.1])}
    # A large epsilon again: Adam would magnify a gradient that is zero but for rounding.
    kind, settings = r.choice(
        [
            (torch.optim.SGD, {"lr": 0.02}),
            (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "nesterov": r.random() < 0.5}),
            (torch.optim.Adam, {"lr": 0.003, "eps": 1e-2}),
            (torch.optim.AdamW, {"lr": 0.003, "eps": 1e-2, "betas": (0.8, 0.9)}),
            (torch.optim.RMSprop, {"lr": 0.001, "eps": 1e-2, "momentum": r.choice([0, 0.5])}),
        ]
    )
    groups = r.randint(1, 2)

    def make(model):
        weights = [p for p in model.parameters() if p.requires_grad]
        shares = [{"params": weights[k::groups]} for k in range(groups)]
        shares[0] |= decay
        return kind([share for share in shares if share["params"]], **settings)

    return make


@dataclasses.dataclass
class Case:
    model: nn.Module
    batches: list
    make_optimizer: object  # None for inference
    counts: tuple
    mean: bool
    opts: poptorch.Options
    environment: dict
    blocks: dict  # the IPU at which each of these layers begins


def random_case(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    training = r.random() < 0.85
    counts = (
        r.choice([1, 1, 2, 3]),
        r.choice([1, 1, 2, 4, 5]) if training else 1,
        r.choice([1, 1, 2]),
    )
    samples = r.choice([1, 2, 3, 4, 8, 16, 17, 32])
    sample = [r.choice(SIZES), *(r.randint(1, 9) for _ in range(r.choice([0, 1, 1, 2, 2, 2, 3])))]
    stem = nn.Embedding(11, r.choice(SIZES), r.choice([None, 0])) if len(sample) == 1 else None
    stem = stem if r.random() < 0.4 else None

    def inputs(count):
        return torch.randint(11, (count, *sample)) if stem else torch.randn(count, *sample)

    net, out = _layers(r, stem(inputs(samples)) if stem else inputs(samples), r.randint(1, 6))
    classes, width = r.choice(SIZES), out[0].numel()
    # A copy first, so that no layer writes to the input.
    net.insert(0, stem or Function(torch.clone))
    net.extend([nn.Flatten(), Function(lambda x: x / width**0.25), nn.Linear(width, classes)])
    for weight in list(net.parameters())[:-1]:
        weight.requires_grad_(r.random() < 0.9)
    loss, targets = r.choice(
        [
            (nn.CrossEntropyLoss(label_smoothing=r.choice([0, 0.1])), None),
            (nn.CrossEntropyLoss(torch.rand(classes) + 0.5), None),
            (nn.MSELoss(), torch.randn),
            (nn.SmoothL1Loss(), torch.randn),
            (nn.BCEWithLogitsLoss(), torch.rand),
        ]
    )
    total = samples * counts[0] * counts[1] * counts[2]
    batches = [
        (inputs(total), targets(total, classes) if targets else torch.randint(classes, (total,)))
        for _ in range(2)
    ]

    opts, mean = options(*counts).broadcastBuffers(False), r.random() < 0.8
    if training:
        opts.Training.accumulationAndReplicationReductionType(
            poptorch.ReductionType.Mean if mean else poptorch.ReductionType.Sum
        )
        opts._Popart.set("autoRecomputation", int(r.random() < 0.2))
    for kind in ("Weight", "Optimizer", "Activation", "Accumulator") if r.random() < 0.1 else ():
        settings = poptorch.TensorLocationSettings().useOnChipStorage(r.random() < 0.3)
        getattr(opts.TensorLocations, f"set{kind}Location")(settings)
    starts = sorted(r.sample(range(1, len(net)), r.choice([0, 0, 0, 1, 2])))
    if starts and r.random() < 0.5:
        opts.setExecutionStrategy(poptorch.ShardedExecution())
    environment = {
        "TREMULA_THREADS": str(r.choice([1, 2, 2, 3, 4, 16, 64])),
        "TREMULA_PLACEMENT": r.choice(["auto", "exact"]) if starts else "auto",
    }
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and r.random() < 0.3:
        environment["TREMULA_VECTORS"] = "avx2"
    model = WithLoss(net, loss) if training else WithLoss(net, loss).eval()
    optimizer = _optimizer(r) if training else None
    if r.random() < 0.15:
        model.double()
        batches = [[x.double() if x.is_floating_point() else x for x in data] for data in batches]
    blocks = {start: ipu for ipu, start in enumerate(starts, 1)}
    return Case(model, batches, optimizer, counts, mean, opts, environment, blocks)
