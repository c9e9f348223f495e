"""Many threads: the same bits, the machine's limits, and the prediction."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import poptorch
import tremula
from support import Function, WithLoss, options


def network():
    return WithLoss(
        nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 8)
        )
    )


def trained(model, batch, between=lambda trainer: None):
    model = copy.deepcopy(model)
    trainer = poptorch.trainingModel(
        model, options(2), poptorch.optim.SGD(model.parameters(), 1e-3)
    )
    for _ in range(3):
        trainer(*batch)
        between(trainer)
    trainer.copyWeightsToHost()
    return model.state_dict()


@pytest.mark.parametrize("threads", [3, 16, 64])
def test_many_threads_give_the_same_bits_each_time(threads, monkeypatch):
    model, batch = network(), (torch.randn(74, 3, 16, 16), torch.randn(74, 8))
    monkeypatch.setenv("TREMULA_THREADS", "1")
    alone = trained(model, batch)
    monkeypatch.setenv("TREMULA_THREADS", str(threads))
    first = trained(model, batch)
    torch.testing.assert_close(first, alone)
    torch.testing.assert_close(trained(model, batch), first, rtol=0, atol=0)


def test_a_prediction_leaves_the_training_alone():
    model, batch = network(), (torch.randn(16, 3, 16, 16), torch.randn(16, 8))
    predictions = []
    got = trained(model, batch, lambda t: predictions.extend(tremula.predict_scaling(t, [4])))
    torch.testing.assert_close(got, trained(model, batch), rtol=0, atol=0)
    assert [p.threads for p in predictions] == [4, 4, 4]
    assert all(p.seconds > 0 and p.efficiency == p.speedup / 4 for p in predictions)


def test_a_prediction_names_what_one_thread_must_do():
    def last_writes(table, places, values):
        return table.scatter(0, places - 1, values), torch.special.airy_ai(table)

    arguments = torch.zeros(9), torch.randint(1, 10, (200_000,)), torch.randn(200_000)
    model = poptorch.inferenceModel(Function(last_writes))
    model(*arguments)
    (prediction,) = tremula.predict_scaling(model, [16])
    (scatter,) = (b for b in prediction.bottlenecks if b.name.startswith("scatter"))
    assert scatter.threads == 1 and "test_scaling.py:" in scatter.line
    assert "Predicted for 16 threads" in str(prediction)


def test_a_compiled_function_is_predicted_without_touching_its_tensors():
    total = torch.zeros(100)
    add = tremula.compile(lambda x: total.add_(x + 1).sum())
    for _ in range(4):
        add(torch.ones(100))
    assert len(tremula.predict_scaling(add)) == 2
    assert total.eq(8).all()


def test_what_cannot_be_predicted_is_refused():
    model = poptorch.inferenceModel(nn.Linear(1, 1))
    with pytest.raises(poptorch.Error, match="compile"):
        tremula.predict_scaling(model)
    with pytest.raises(ValueError, match="from 1 to 1024"):
        tremula.predict_scaling(model, [0])


COUNT_CORES = """
import os, torch, poptorch, tremula.machine
poptorch.inferenceModel(torch.nn.Linear(512, 512))(torch.ones(512, 512))
allowed = (os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task"))
print(tremula.machine.describe_machine()["Threads"], len(set().union(*allowed)))
"""


def test_binding_openmp_leaves_all_cores():
    def cores(**settings):
        environment = os.environ | {"OMP_NUM_THREADS": "1", **settings}
        environment.pop("TREMULA_THREADS", None)
        return subprocess.check_output([sys.executable, "-c", COUNT_CORES], env=environment)

    assert cores(OMP_PROC_BIND="true") == cores()
