"""One of two processes: `python collective_programs.py RANK FOLDER`. It saves what each case gave.

The second process starts to compile later, so the two often make the same call in different ways.
"""

import contextlib
import datetime
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import tremula
from support import logged

STEPS, LATE = 40, 7
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def network(*middle):
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(4, 4), nn.Tanh())]
    return nn.Sequential(*layers[:6], *middle, *layers[6:]).double()


def batches(rank):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(STEPS, 6, 4, generator=generator, dtype=torch.float64)


def step_of(model, after_backward=lambda: None, forward=None):
    forward = forward or model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        loss = F.mse_loss(forward(x), x)
        loss.backward()
        after_backward()
        optimizer.step()

    return step


def train(step, model, wrap):
    step = wrap(step)
    for x in batches(dist.get_rank()):
        step(x)
    return model.state_dict()


def with_both_batches():
    step = step_of(model := network())
    for x in torch.cat([batches(0), batches(1)], 1):
        step(x)
    return model.state_dict()


@case
def ddp(wrap):
    model = DistributedDataParallel(network(), bucket_cap_mb=1e-4)
    return train(step_of(model), model.module, wrap)


@case
def ddp_itself(wrap):
    model = DistributedDataParallel(network())
    return train(step_of(model, forward=wrap(model)), model.module, lambda step: step)


@case
def all_reduce(wrap):
    model = network()

    def average():
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()

    return train(step_of(model, average), model, wrap)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = network(nn.BatchNorm1d(4))
        self.heads = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(2))

    def forward(self, x):
        return self.heads[int(x[0, 0] > 1.2)](self.trunk(x))


def sum_bucket(_, bucket):
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


@case
def ddp_with_options_and_failing_checks(wrap):
    model = DistributedDataParallel(
        Branching(), find_unused_parameters=True, gradient_as_bucket_view=True
    )
    model.register_comm_hook(None, sum_bucket)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def step(x):
        with model.no_sync():
            F.mse_loss(model(x[:3]), x[:3]).backward()
        F.mse_loss(model(x[3:]), x[3:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            return model(x)

    return train(step, model, wrap)


@case
def backward_that_seldom_sets_off_the_reducer(wrap):
    model = DistributedDataParallel(inner := network())
    accumulate = wrap(lambda x: F.mse_loss(inner(x), x).backward())
    for number, x in enumerate(batches(dist.get_rank()), 1):
        with model.no_sync() if number % 10 else contextlib.nullcontext():
            model(x)
            accumulate(x)
    return [weight.grad for weight in inner.parameters()]


@case
def other_collectives(wrap):
    model = network()
    descend = step_of(model)

    def step(x):
        dist.broadcast(model[0].bias.data, 1)
        both = [torch.empty_like(x), torch.empty_like(x)]
        work = dist.all_gather(both, x, group=dist.group.WORLD, async_op=True)
        descend(x)
        work.wait()
        descend(both[0] - both[1])

    return train(step, model, wrap)


@torch.library.custom_op("collective_programs::summed", mutates_args=())
def summed(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x := x.clone())
    return x


summed.register_fake(torch.empty_like)


class SumsGradient(nn.Module):
    """As in tensor parallelism, only its backward pass talks."""

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            dist.all_reduce(total := gradient.clone())
            return total

    def forward(self, x):
        return self.Sum.apply(x)


@case
def collective_in_a_backward_pass(wrap):
    model = network(SumsGradient())
    return train(step_of(model, forward=wrap(model)), model, lambda step: step)


@case
def custom_operator_before_a_failing_check(wrap):
    model = network()
    descend = step_of(model)

    def step(x):
        total = summed(x)
        descend(-total if x[0, 0] > 1.2 else total)

    return train(step, model, wrap)


@case
def collectives_in_hooks(wrap):
    model = network()
    step = step_of(model, forward=wrap(model))
    for number, x in enumerate(batches(dist.get_rank())):
        if number == LATE - 1:  # only one process has a program by now
            for weight in model.parameters():
                weight.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))
        step(x)
    return model.state_dict()


def run(function):
    compiled = []

    def wrap(plain):
        calls = itertools.count(-LATE * dist.get_rank())

        def late(x):
            if (number := next(calls)) == 0:
                compiled.append(tremula.compile(plain))
            return (plain if number < 0 else compiled[-1])(x)

        return late

    wanted = function(lambda plain: plain)
    with logged() as warnings:
        got = function(wrap)
    facts = tremula.inspect(compiled[-1])
    parts = [(part.function, part.calls) for part in facts.parts]
    eager = facts.eager_calls
    return {"wanted": wanted, "got": got, "warnings": warnings, "parts": parts, "eager": eager}


def sum_if_in_a_job(x):
    x = x.sin().cos().exp()
    if dist.is_initialized():
        dist.all_reduce(x)
    return x


def whole_program():
    found = tremula.autocompile()
    got = ddp(lambda step: step)
    return {"got": got, "parts": [(x.function, x.calls) for x in tremula.inspect(found).parts]}


def lose_the_peer():
    step = tremula.compile(step_of(DistributedDataParallel(network())))
    for x in batches(0):
        step(x)
    if dist.get_rank() == 1:
        return None
    with contextlib.suppress(RuntimeError):
        step(x)
        return False
    return True


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    early = tremula.compile(sum_if_in_a_job)
    for _ in range(5):
        early(torch.zeros(3))
    results = {"calls_before_joining": 5 - tremula.inspect(early).eager_calls}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, 2, rank)
    results["after_joining"] = early(torch.zeros(3))
    for name, function in CASES.items():
        results[name] = run(function)
    results["whole_program"] = whole_program()
    results["has_raised"] = lose_the_peer()
    torch.save(results, folder / f"{rank}.pt")
    os._exit(0)  # without a word to its peer
