import subprocess
import sys

SCRIPT = """
import ctypes, sys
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
