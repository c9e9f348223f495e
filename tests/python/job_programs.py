"""Programs that test_jobs.py starts in several processes: job_programs.py NAME FOLDER."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import popdist
import popdist.poptorch
import poptorch
import tremula
from support import WithLoss


def network(kind):
    if kind == "wide":  # several buckets, with buffers and random numbers
        layers = [nn.Linear(8, 1100), nn.BatchNorm1d(1100), nn.Dropout(0.2), nn.Linear(1100, 1100)]
        layers += [nn.Tanh(), nn.Linear(1100, 1100), nn.Linear(1100, 3)]
    else:  # it runs in tiles of samples
        layers = [nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)]
    return WithLoss(nn.Sequential(*layers), F.cross_entropy).to(
        torch.half if kind == "half" else torch.float32
    )


def trainer_for(model, options, seed=3):
    options.deviceIterations(2).Training.gradientAccumulation(2)
    options.createOrSet(random_seed=seed)
    options.Precision.enableStochasticRounding(True)
    optimizer = poptorch.optim.SGD(model.parameters(), 0.02, momentum=0.9, max_grad_norm=1.0)
    return poptorch.trainingModel(model, options, optimizer), optimizer


def batch(number, trainer):
    """This process's part of what four replicas take in a call."""
    x = torch.randn(4, 4, 64, 8, generator=torch.Generator().manual_seed(number))
    place = trainer.options.Distributed
    x = x.chunk(place.numProcesses, 1)[place.processId].flatten(0, 2)
    return x.to(trainer.net[0].weight.dtype), x[:, :3].argmax(1)


def trained(kind, options, calls=3, process=0):
    torch.manual_seed(process)
    trainer, _ = trainer_for(model := network(kind), options, 3 + process)
    for number in range(calls):
        trainer(*batch(number, trainer))
    return model, trainer


def train(folder):
    results, process = {}, popdist.getInstanceIndex()
    for kind in ("wide", "small", "half"):
        model, trainer = trained(kind, popdist.poptorch.Options(), process=process)
        results[kind] = model.state_dict()
    _, trainer = trained("wide", popdist.poptorch.Options())
    results["plan"] = trainer._executable.executable.plan_text()
    with tremula.profile(trainer) as profile:
        trainer(*batch(0, trainer))
    results["sends"] = sum(kernel.name == "send gradients" for kernel in profile.kernels)
    try:
        trained("small" if process else "wide", popdist.poptorch.Options())
    except poptorch.Error as error:
        results["mismatch"] = error.message
    torch.save(results, folder / f"{process}.pt")


def collectives(folder):
    import horovod.torch as hvd

    hvd.init()
    own, layer = torch.tensor([hvd.rank() + 1.0]), nn.Linear(2, 2)
    nn.init.constant_(layer.weight, hvd.rank())
    hvd.broadcast_parameters(layer.state_dict(), 1)
    results = [hvd.allreduce(own), hvd.allreduce(own, op=hvd.Sum), hvd.broadcast(own, 1)]
    results += [hvd.allgather(own.repeat(hvd.rank() + 1)), layer.weight[0]]
    place = hvd.size(), popdist.getNumTotalReplicas(), popdist.getReplicaIndexOffset()
    print(torch.cat(results).tolist(), place, sys.argv[3:], os.environ["TREMULA_NOTE"])


def listening(folder):
    """The addresses of this process and of its launcher."""
    import horovod.torch as hvd

    hvd.init(), hvd.allreduce(torch.ones(1))
    for line in subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines():
        if any(f"pid={pid}," in line for pid in (os.getpid(), os.getppid())):
            os.write(1, f"{line.split()[3]}\n".encode())  # at once, or two lines may mix


def interrupted(folder):
    """The first time, the second process meets the signal in argv after two calls."""
    torch.manual_seed(0)
    trainer, optimizer = trainer_for(model := network("small"), popdist.poptorch.Options())
    process, checkpoint, start = popdist.getInstanceIndex(), folder / "checkpoint.pt", 0
    if checkpoint.exists():
        start, weights, state = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for number in range(start, 4):
        if number == 2 and process == 1 and not start:
            os.kill(os.getpid(), getattr(signal, sys.argv[3]))
        try:
            trainer(*batch(number, trainer))
        finally:
            torch.save(model.state_dict(), folder / f"{process}.pt")
        if process == 0:
            torch.save((number + 1, model.state_dict(), optimizer.state_dict()), checkpoint)


def fit(folder):
    from torch.utils.data import DataLoader

    from lightning_models import Model, data, trainer

    torch.manual_seed(popdist.getInstanceIndex())
    trainer(accelerator="ipu", max_epochs=1).fit(model := Model(), DataLoader(data(8), 4))
    torch.save(model.state_dict(), folder / f"{popdist.getInstanceIndex()}.pt")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
