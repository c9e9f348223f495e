"""What a user sees of a compilation."""

import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios

import pytest
import torch

import poptorch
from support import infer, linear_batch, linear_model
from tremula.core.progress import CompileProgress


@pytest.mark.usefixtures("no_cache")
def test_the_debug_log_has_the_graph_and_the_phases(log):
    poptorch.setLogLevel("DEBUG")
    infer(poptorch.BeginBlock(linear_model().half(), ipu_id=1), *(x.half() for x in linear_batch()))
    text = "\n".join(log)
    assert re.search(r'contract f32\[2,3\] .* module="net" stage=1 ipu=1', text)
    assert re.findall(r"Phase '(.*)' took", text) == [
        "capture",
        "optimize",
        "plan",
        "generate code",
    ]


def test_the_bar_shows_on_a_terminal_only(capfd):
    infer(torch.neg, torch.ones(1))
    assert capfd.readouterr().err == ""
    terminal, line = pty.openpty()
    fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    program = "import poptorch, torch; poptorch.inferenceModel(torch.nn.ReLU())(torch.ones(1))"
    subprocess.run([sys.executable, "-c", program], stderr=line, check=True)
    assert b"Compiling: generate code" in os.read(terminal, 10000)


@pytest.mark.parametrize("phase", ["capture", "optimize", "plan", "generate code"])
@pytest.mark.usefixtures("no_cache")
def test_ctrl_c_ends_it_and_leaves_the_model_usable(phase, monkeypatch):
    def interrupt(self, now, done=0):
        if now == phase:
            signal.raise_signal(signal.SIGINT)

    trainer, batch = poptorch.trainingModel(linear_model()), linear_batch()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CompileProgress, "__call__", interrupt)
        trainer(*batch)
    assert trainer(*batch)[1] > trainer(*batch)[1]


@pytest.mark.engine_only
def test_a_dumped_plan_can_be_forced(tmp_path, monkeypatch):
    layer, x = torch.nn.Linear(40, 48), torch.randn(7, 40)
    monkeypatch.setenv("TREMULA_DUMP", str(tmp_path))
    infer(layer, x)
    (plan,) = tmp_path.glob("*/*-plan.txt")
    (schedules := tmp_path / "schedules").write_text("\ufeff" + plan.read_text(), newline="\r\n")
    monkeypatch.setenv("TREMULA_SCHEDULES", str(schedules))
    torch.testing.assert_close(infer(layer, x), layer(x))
    schedules.write_text(plan.read_text().replace("threads ( 1", "threads ( 0"))
    with pytest.raises(poptorch.Error, match="cannot be forced"):
        infer(layer, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepared_weights_follow_each_copy_to_the_device(dtype):
    layers = [torch.nn.Conv2d(64, 128, 3), torch.nn.BatchNorm2d(128), torch.nn.Linear(14, 900)]
    model, x = torch.nn.Sequential(*layers).eval().to(dtype), torch.randn(1, 64, 16, 16).to(dtype)
    executor, tolerance = poptorch.inferenceModel(model), 1e-4 if dtype == torch.float32 else 0.1
    for tensor in [torch.ones(1), layers[0].weight, layers[1].running_var, layers[2].weight]:
        executor(x)
        tensor.detach().mul_(2)
        executor.copyWeightsToDevice()
        torch.testing.assert_close(executor(x), model(x), rtol=tolerance, atol=tolerance)
