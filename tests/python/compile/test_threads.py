"""A program borrows PyTorch's OpenMP threads, where and while that is safe."""

import ctypes
import subprocess
import sys

import pytest
import torch

import tremula

FORKING = """
import os, signal, sys, torch
if sys.argv[1] == "before":
    import tremula
torch.set_num_threads(2)
torch.ones(1_000_000).exp()  # starts OpenMP's threads, which a child lacks

def step(x):  # PyTorch would use one thread for each of these
    waves = [(x * k + 1) * x - k for k in range(30)]
    return waves, torch.randn(100_000), torch.special.bessel_j0(x[:9])

if os.fork() == 0:
    signal.alarm(60)
    import tremula
    compiled, x = tremula.compile(step, strict=True), torch.rand(30_000)
    for _ in range(5):
        assert torch.allclose(compiled(x)[0][7], step(x)[0][7], atol=1e-5)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_forked_child_compiles_though_its_parent_never_did(imported):
    assert subprocess.run([sys.executable, "-c", FORKING, imported], check=False).returncode == 0


DIFFERENTIATING = """
import os, sys, torch, tremula
weight, forward = torch.ones(2, requires_grad=True), tremula.compile(lambda x: x.softmax(0))
for _ in range(3):
    forward(torch.ones(2))
weight.sum().backward()
if os.fork() == 0:
    weight.sum().backward()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_can_still_use_autograd():
    assert subprocess.run([sys.executable, "-c", DIFFERENTIATING], check=False).returncode == 0


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("two_threads")
def test_fallbacks_run_outside_the_parallel_region():
    level, levels = ctypes.CDLL(torch._C.__file__).omp_get_level, []

    @torch.library.custom_op("test_threads::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        levels.append(level())
        return x / 2

    halved.register_fake(torch.empty_like)

    def step(x):
        return halved(halved((x @ x).tanh()) @ x) @ x

    compiled = tremula.compile(step, strict=True)
    for x in torch.randn(5, 300, 300) / 20:
        torch.testing.assert_close(compiled(x), step(x))
    assert tremula.inspect(compiled).fallback_ops == ["test_threads.halved.default"]
    assert levels == [0] * 20
