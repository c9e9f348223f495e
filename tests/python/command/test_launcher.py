import subprocess
import sys

SCRIPT = """
import collections, ctypes, sys
import horovod.torch as hvd
import popart, popdist, popdist.poptorch, poptorch, torch
from examples_utils import load_lib

ctypes.cdll.LoadLibrary("./build/custom_ops.so")
torch.ops.load_library("./build/other.so")
load_lib("ops.cpp")
assert ctypes.CDLL(None).abs(-3) == 3
try:
    ctypes.CDLL("./build/custom_ops.so").compute()
except poptorch.Error as error:
    print(error.message)

class Model(torch.nn.Module):
    def forward(self, x):
        return poptorch.custom_op([x], "LeakyRelu", "custom.ops", 1, [x], {"alpha": 0.5})[0]

optimizer = torch.optim.SGD([torch.zeros(1)], 1)
assert torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5, -1, False).gamma == 0.5
assert torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2, verbose=True).patience == 2

assert isinstance([], collections.Sequence)

hvd.init()
options = popdist.poptorch.Options()
options._Popart.set("syntheticDataMode", int(popart.SyntheticDataMode.Off))
result = poptorch.inferenceModel(Model(), options)(-torch.ones(1))
print(__name__, sys.argv[1:], hvd.allreduce(result).item())
"""


def test_an_abandoned_script_runs(tmp_path):
    (tmp_path / "old.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tremula", "run", "old.py", "--flag", "1"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    refusal, result = finished.stdout.splitlines()
    assert "compute() is in ./build/custom_ops.so" in refusal
    assert result == "__main__ ['--flag', '1'] -0.5"


AGED = """
import ctypes, os, pathlib, sysconfig, torch

assert os.path.exists("ops/build/ops.so") and pathlib.Path("ops/ops.so").is_file()
assert not os.path.exists("other/fast.so") and not os.path.exists("ops/ops.txt")
ctypes.cdll.LoadLibrary("./empty.so")
torch.utils.data.Sampler([sysconfig.get_config_vars()["SO"]])
torch.save(pathlib.Path(), "old.pt")
torch.load("old.pt")
"""


def test_what_only_age_broke(tmp_path):
    for folder, header in ("ops", "popart/op.hpp"), ("other", "vector"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "op.cpp").write_text(f"#include <{header}>")
    (tmp_path / "empty.so").touch()
    (tmp_path / "old.py").write_text(AGED)
    command = [sys.executable, "-m", "tremula", "run", "old.py"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode and "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" in finished.stderr


OLD_NUMPY = """
import numpy as np

assert np.trapz([0, 1], [0, 2]) == 1
assert np.cumproduct([2, 3]).tolist() == [2, 6] and np.alltrue([1, 2]) and np.NINF < -1e308
assert np.asfarray([1], int).dtype == np.float_ and np.asscalar(np.array([3])) == 3
assert np.array([1, 5]).ptp() == 4 and np.math.factorial(3) == 6
assert issubclass(np.VisibleDeprecationWarning, Warning)
"""


def test_a_script_gets_the_names_of_numpy_1(tmp_path):
    (tmp_path / "old.py").write_text(OLD_NUMPY)
    command = [sys.executable, "-m", "tremula", "run", "old.py"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
