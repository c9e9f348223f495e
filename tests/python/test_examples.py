import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_the_demo_learns():
    finished = run("fashion_mnist.py", "--epochs", "2")
    assert finished.returncode == 0, finished.stderr
    assert float(re.search(r"accuracy +([\d.]+)%", finished.stdout)[1]) > 82


def test_the_demo_names_missing_data(tmp_path):
    finished = run("fashion_mnist.py", "--data", tmp_path)
    assert finished.returncode == 1
    assert "dataset-fashion-mnist" in finished.stderr


def test_ppo_balances_the_pole():
    finished = run("cartpole.py", "--rounds", "60")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert int(re.findall(r"stays up for (\d+)", finished.stdout)[-1]) > 200


def test_the_physics_informed_network_finds_the_solution(tmp_path):
    finished = run("oscillator.py", "--steps", "6000", "--plot", tmp_path / "plot.png")
    assert finished.returncode == 0, finished.stderr
    assert "uncompiled" not in finished.stderr
    assert float(re.search(r"error is (\d+\.\d+)", finished.stdout)[1]) < 0.05
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
