"""The tutorial's code runs as it is printed, and does what its text says."""

import re
import runpy
from pathlib import Path

import pytest
import torch

TUTORIAL = (Path(__file__).parents[3] / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"^```python\n(.*?)^```", TUTORIAL, re.MULTILINE | re.DOTALL)


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^loss (\S+) in", output, re.MULTILINE)]


def test_the_script_trains_compiled_and_is_profiled(tmp_path, monkeypatch, capsys, log):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("\n".join(BLOCKS))
    names = runpy.run_path("train.py")
    output = capsys.readouterr().out
    assert log == []
    assert names["accuracy"] > 0.95
    assert torch.load("circle.pt").keys() == names["model"].state_dict().keys()
    assert names["report"].eager_calls < 10
    assert names["report"].fallback_ops == []
    assert re.search(r"^refused: .*train\.py:\d+", output, re.MULTILINE)
    assert names["profile"].kernels[0].name in output
    assert any("train.py:" in kernel.line for kernel in names["profile"].kernels)

    plain = {}
    exec(BLOCKS[0], plain)
    for _ in range(3):
        plain["epoch"](plain["step"])
    assert losses_in(output)[:5] == pytest.approx(losses_in(capsys.readouterr().out), abs=0.003)
