"""Choosing a device, and moving between them. scripts/test runs the other tests on XLA too."""

import copy
import os
import signal
import subprocess
import sys

import jax
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
import tremula
import tremula._engine as engine
from support import Function, WithLoss, infer, linear_batch, linear_model, options
from tremula.core import devices
from tremula.xla import executable

XLA = "cuda" if os.environ.get("TREMULA_DEVICE") == "cuda" else "xla-cpu"


@pytest.fixture
def on(monkeypatch):
    return lambda device: monkeypatch.setenv("TREMULA_DEVICE", device)


def trainer_for(model, opts):
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.01)
    return poptorch.trainingModel(model, opts.randomSeed(1), optimizer)


@pytest.mark.parametrize("order", [("cpu", XLA), (XLA, "cpu")])
def test_training_resumes_on_the_other_device(order, on, tmp_path):
    model = WithLoss(
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    )
    batch = linear_batch(32)
    on(order[0])
    first = trainer_for(model, options(2, 2, 2))
    first(*batch)
    first.save(tmp_path / "model.poptorch")
    on(order[1])
    second = poptorch.load(tmp_path / "model.poptorch")
    for _ in range(2):
        assert_close(second(*batch), first(*batch), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("replicas", [1, 2, 3, 8])
def test_replicas_spread_over_the_devices_that_there_are(replicas, on):
    model, batch = linear_model(), linear_batch(2 * 2 * replicas * 3)
    on("cpu")
    reference = trainer_for(copy.deepcopy(model), options(2, 2, replicas))
    expected = reference(*batch)
    on(XLA)
    trainer = trainer_for(model, options(2, 2, replicas))
    assert_close(trainer(*batch), expected)
    assert_close(trainer.state_dict(), reference.state_dict())
    available = len(jax.local_devices(backend=XLA.removeprefix("xla-")))
    is_spread = any(replicas % n == 0 for n in range(2, available + 1))
    assert ("all-reduce" in trainer._executable.executable.compiled_text) == is_spread


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("fault", ["index", "host"])
def test_a_failure_keeps_the_last_finished_update(fault, replicas, on):
    def refuse_large(x):
        if fault == "host" and x.max() > 4:
            raise KeyError("too large")
        return x

    class Model(nn.Embedding):
        def forward(self, ids):
            ids = poptorch.CPU(refuse_large, "check")(ids)
            return poptorch.identity_loss(super().forward(ids) ** 2, "sum")

    on(XLA)
    model, ids = Model(5, 2), torch.tensor([0, 1, 9, 2]).repeat_interleave(replicas)
    reference = trainer_for(copy.deepcopy(model), options(2, 1, replicas))
    reference(ids[: 2 * replicas])
    trainer = trainer_for(model, options(4, 1, replicas))
    with pytest.raises(poptorch.Error, match="too large" if fault == "host" else "9"):
        trainer(ids)
    assert_close(trainer.state_dict(), reference.state_dict())


def test_ctrl_c_waits_for_the_end_of_the_call(on):
    def interrupt(x):
        if x.any():
            os.kill(os.getpid(), signal.SIGINT)
        return x

    on(XLA)
    model, data = linear_model(), linear_batch()
    reference = trainer_for(copy.deepcopy(model), options())
    reference(*data)
    model.loss = lambda out, y: nn.functional.mse_loss(out, poptorch.CPU(interrupt, "press")(y))
    trainer = trainer_for(model, options())
    with pytest.raises(KeyboardInterrupt):
        trainer(*data)
    assert_close(trainer.state_dict(), reference.state_dict())


def test_running_out_of_memory_leaves_the_hosts_weights(on):
    class Greedy(nn.Linear):
        def forward(self, x):
            wide = super().forward(x).expand(2**22, 2**22)
            return poptorch.identity_loss((wide @ wide).relu() @ wide, "sum")

    on(XLA)
    model = Greedy(1, 1)
    before = copy.deepcopy(model.state_dict())
    trainer = trainer_for(model, options())
    with pytest.raises(poptorch.Error, match="out of memory"):
        trainer(torch.ones(1, 1))
    trainer.destroy()
    assert_close(model.state_dict(), before)


def test_what_xla_lacks_is_refused_by_name_or_keeps_to_the_cpu(on, monkeypatch, log, tmp_path):
    def run(opts):
        executor = poptorch.inferenceModel(Function(torch.neg), opts)
        executor(torch.ones(2))
        return executor

    on(XLA)
    with pytest.raises(poptorch.Error, match=f"{XLA} lacks profiling"):
        run(options().enableProfiling(tmp_path))
    with pytest.raises(poptorch.Error, match="Only the CPU"), tremula.profile(run(options())):
        pass
    on("")
    monkeypatch.setattr(devices, "usable_gpus", jax.local_devices)
    poptorch.setLogLevel("INFO")
    assert isinstance(run(options())._executable.executable, executable.XlaExecutable)
    assert any("Running on cuda" in line for line in log)
    run(options().enableProfiling(tmp_path))
    assert any("only the CPU has profiling" in line for line in log)


def test_a_missing_or_unknown_device_says_what_to_do(on, monkeypatch):
    monkeypatch.setattr(devices, "_has_cuda_extra", lambda: False)
    on("cuda")
    with pytest.raises(poptorch.Error, match=r"Install the extra tremula\[cuda13\]"):
        poptorch.inferenceModel(Function(torch.neg))(torch.ones(2))
    on("gpu")
    with pytest.raises(ValueError, match="'cpu', 'cuda' or 'xla-cpu'"):
        poptorch.inferenceModel(Function(torch.neg))(torch.ones(2))


@pytest.mark.parametrize(("release", "gpus"), [("0.9.1", 1), ("0.12.0", 1), ("0.11.0", 0)])
def test_another_jax_or_no_driver_keeps_quietly_to_the_cpu(release, gpus, on, monkeypatch, log):
    monkeypatch.setattr(devices, "_has_cuda_extra", lambda: True)
    monkeypatch.setattr(devices, "_gpu_count", lambda: gpus)
    monkeypatch.setattr(devices.importlib.metadata, "version", lambda _: release)
    on("")
    assert isinstance(devices.new_state({}), engine.State)
    assert log == []
    on("cuda")
    with pytest.raises(poptorch.Error, match=f"not {release}" if gpus else "no GPU"):
        devices.new_state({})


@pytest.mark.parametrize(
    ("gpus", "shares"), [(4, [[0, 1, 2, 3]]), (4, [[0, 1], [2, 3]]), (2, [[0], [0], [1], [1]])]
)
def test_the_processes_of_a_host_share_out_its_gpus(gpus, shares, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(len(shares)))
    for process, share in enumerate(shares):
        monkeypatch.setenv("LOCAL_RANK", str(process))
        assert list(devices.own_share(gpus)) == share


def test_the_exported_stablehlo_runs_elsewhere(tmp_path):
    model, x = nn.Sequential(), torch.randn(6, 4)
    model.add_module('a "quoted"\nname', nn.Linear(4, 3, bias=False))
    poptorch.inferenceModel(model, options(3)).compileAndExport(tmp_path / "m.poptorch", x)
    command = [sys.executable, "-m", "tremula", "export", "--stablehlo", "m.poptorch"]
    subprocess.run(command, cwd=tmp_path, check=True)
    text, device = (tmp_path / "m.mlir").read_text(), jax.local_devices(backend="cpu")[0]
    assert r'tremula.variable = "model/a \22quoted\22\0Aname.weight"' in text
    with jax.enable_x64():
        arguments = jax.device_put([x.numpy(), model[0].weight.detach().numpy(), 0, 0], device)
        output = device.client.compile_and_load(text, [device]).execute(arguments)[0]
    assert_close(torch.tensor(output.tolist()), model(x))


def test_executables_come_from_the_cache(on, monkeypatch, tmp_path):
    """With their own process's host functions. A damaged entry is only a miss."""

    def run(function, x):
        model = Function(lambda x: poptorch.CPU(function, "host")(x * 2) + 1)
        return infer(model, x, opts=options().enableExecutableCaching(tmp_path))

    def entries():
        return {file: file.stat().st_ino for file in tmp_path.glob("*.xla")}

    on(XLA)
    x = torch.arange(4.0)
    assert_close(run(torch.sin, x), torch.sin(x * 2) + 1)
    first = entries()
    assert_close(run(torch.cos, x), torch.cos(x * 2) + 1)
    assert len(first) == 1 and entries() == first
    next(iter(first)).write_bytes(b"damaged")
    assert_close(run(torch.cos, x), torch.cos(x * 2) + 1)
    assert entries() != first
    assert_close(run(torch.cos, x[:3]), torch.cos(x[:3] * 2) + 1)
    monkeypatch.setenv("TREMULA_NO_CACHE", "1")
    run(torch.cos, x[:2])
    assert len(entries()) == 2
