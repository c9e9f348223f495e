"""`tremula run --compile` gives an unedited program's results, and says what it compiled."""

import re
import socket
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

START = """
import torch
from torch import nn

torch.manual_seed(0)
layers = [layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.Tanh())]
model = nn.Sequential(*layers).double()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
"""
TOP_LEVEL = """
for index in range(80):
    x = torch.randn(8, 4).double()
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    if index % 40 == 39:
        print(index, round(loss.item(), 8))
print(__name__, loss.item(), sorted(name for name in globals() if name[0] != "_"))
"""
IN_A_MODULE = """
class Policy(nn.Module):
    def act(self, x):
        return model(x).softmax(-1).argmax(-1).sum()


def train(policy):
    for _ in range(80):
        x = torch.randn(8, 4).double()
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return sum(int(policy.act(torch.randn(8, 4).double())) for _ in range(200))
"""
LIBRARY = """
import warnings


def both_passes(model, x):
    x = x.double()
    loss = (model(x) - x).square().mean()
    del x
    loss.backward()
    return loss.detach()


def update(optimizer):
    warnings.warn("shown once")
    optimizer.step()
    optimizer.zero_grad()


def epoch(model, optimizer, batches):
    for x in batches:
        loss = both_passes(model, x)
        update(optimizer)
    return loss
"""
WITH_THE_LIBRARY = """
import sys

sys.path.append("site-packages")
import library

for _ in range(3):
    print(library.epoch(model, optimizer, torch.randn(40, 8, 4)).item())
"""
THEN_LBFGS = """
optimizer.param_groups[0]["lr"] = 1e-5
x = torch.randn(8, 4).double()


def step():
    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure)


for index in range(1001):
    if index == 1000:
        optimizer = torch.optim.LBFGS(model.parameters(), 1e-3, 150, 150, 0, 0, history_size=1)
    loss = step()
print(loss.item())
"""
UNDER_DDP = """
import torch.distributed as dist

dist.init_process_group("gloo")
wrapper = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(dist.get_rank())
for _ in range(80):
    x = torch.randn(8, 4).double()
    optimizer.zero_grad()
    loss = (wrapper(x) - x).square().mean()
    loss.backward()
    optimizer.step()
torch.save(model.state_dict(), f"{dist.get_rank()}.pt")
dist.destroy_process_group()
"""


def run(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


def numbers_rounded(text):
    return re.sub(r"\d\.\d+", lambda found: f"{float(found[0]):.7f}", text)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_loop_at_the_top_level(tmp_path, newline):
    (tmp_path / "train.py").write_text(START + TOP_LEVEL, "utf-8-sig", newline=newline)
    finished = run(tmp_path, "-m", "tremula", "run", "--compile", "train.py")
    assert numbers_rounded(finished.stdout) == numbers_rounded(run(tmp_path, "train.py").stdout)
    assert re.match(
        r"Compiled 1 part, .*\n.*% train.py:11-17 in <module>, \d\d calls\n", finished.stderr
    )


def test_a_module_with_an_imported_loop_and_a_policy(tmp_path):
    (tmp_path / "learning.py").write_text(START + IN_A_MODULE)
    (tmp_path / "start.py").write_text(
        "import sys, learning as l\nprint(l.train(l.Policy()), sys.argv[1:])"
    )
    finished = run(tmp_path, "-m", "tremula", "run", "--compile", "-m", "start", "--flag")
    assert finished.stdout == run(tmp_path, "-m", "start", "--flag").stdout
    assert re.findall(r"learning.py:[\d-]+ in (\w+), ", finished.stderr) in (
        ["train", "act"],
        ["act", "train"],
    )


def test_an_installed_loop_whose_passes_and_update_are_in_two_callees(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text(LIBRARY)
    (tmp_path / "train.py").write_text(START + WITH_THE_LIBRARY)
    finished = run(tmp_path, "-m", "tremula", "run", "--compile", "train.py")
    assert numbers_rounded(finished.stdout) == numbers_rounded(run(tmp_path, "train.py").stdout)
    parts = re.findall(r"% (\S+) in (\w+), (\d+) calls", finished.stderr)
    assert sorted(name for _, name, _ in parts) == ["both_passes", "update"]
    assert all(int(calls) > 100 for *_, calls in parts)
    assert "library.py:6-10" in [lines for lines, *_ in parts]
    assert finished.stderr.count("UserWarning: shown once") == 1


def test_a_closure_is_compiled_within_one_long_step_of_a_later_optimizer(tmp_path):
    (tmp_path / "train.py").write_text(START + THEN_LBFGS)
    finished = run(tmp_path, "-m", "tremula", "run", "--compile", "train.py")
    assert numbers_rounded(finished.stdout) == numbers_rounded(run(tmp_path, "train.py").stdout)
    assert int(re.findall(r"in closure, (\d+) calls", finished.stderr)[0]) > 50


def test_a_program_that_calls_autocompile_before_it_imports_pytorch(tmp_path):
    (tmp_path / "train.py").write_text("import tremula\ntremula.autocompile()" + START + TOP_LEVEL)
    assert (
        "Compiled 1 part" in run(tmp_path, "-m", "tremula", "run", "--compile", "train.py").stderr
    )


def test_two_processes_under_torchrun_train_as_one_with_both_batches(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(START + UNDER_DDP)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = "--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", *address
    finished = run(tmp_path, *torchrun, "-m", "tremula", "run", "--compile", "train.py")
    assert re.findall(r"Compiled (\d+) part", finished.stderr) == ["2"]

    exec(START, plain := {})
    generators = [torch.Generator().manual_seed(rank) for rank in range(2)]
    for _ in range(80):
        x = torch.cat([torch.randn(8, 4, generator=g) for g in generators]).double()
        plain["optimizer"].zero_grad()
        (plain["model"](x) - x).square().mean().backward()
        plain["optimizer"].step()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), plain["model"].state_dict())


def test_a_program_without_pytorch_keeps_its_exit_status(tmp_path):
    (tmp_path / "other.py").write_text("raise SystemExit(3)")
    with pytest.raises(subprocess.CalledProcessError) as error:
        run(tmp_path, "-m", "tremula", "run", "--compile", "other.py")
    assert error.value.returncode == 3
    assert "did not import PyTorch" in error.value.stderr


def test_a_profile_of_the_steps_that_it_finds(tmp_path):
    (tmp_path / "train.py").write_text(START + TOP_LEVEL)
    finished = run(tmp_path, "-m", "tremula", "profile", "--compile", "train.py")
    assert "WARNING" not in finished.stderr
    assert "train.py:11, training" in (tmp_path / "profile/profile.html").read_text()
