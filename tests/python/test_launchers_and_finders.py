"""Launchers of several processes, and other packages' import hooks."""

import importlib.util
import os
import subprocess
import sys

import pytest

CORES = sorted(os.sched_getaffinity(0))
SCRIPT = """
import os, sys
os.sched_setaffinity(0, map(int, sys.argv[1:]))
import tremula._engine
print(tremula._engine.target()[1])
"""


def threads(variables, cores=CORES):
    environment = {k: x for k, x in os.environ.items() if k != "TREMULA_THREADS"} | variables
    command = [sys.executable, "-c", SCRIPT, *map(str, cores)]
    return int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


@pytest.mark.parametrize(
    ("variables", "sharers"),
    [
        ({"LOCAL_WORLD_SIZE": "2"}, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"MPI_LOCALNRANKS": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x3),2,1", "SLURM_NODEID": "3"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_NODEID": "3"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "2", "MPI_LOCALNRANKS": "1"}, 1),
        ({"SLURM_TASKS_PER_NODE": "2"}, 1),  # a batch script, which is one process
    ],
)
def test_a_launchers_processes_divide_the_cores(variables, sharers):
    assert threads(variables) == max(threads({}) // sharers, 1)


def test_a_process_that_is_bound_to_its_share_does_not_divide_it_again():
    half = CORES[: max(len(CORES) // 2, 1)]
    wanted = min(threads({}, half), max(threads({}) // 2, 1))
    assert threads({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, half) == wanted


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_a_package_that_we_extend_may_be_absent_beside_an_old_finder(monkeypatch):
    class OldFinder:
        def find_module(self, name, path=None):
            return None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, OldFinder()])
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "pytorch_lightning", raising=False)
    assert importlib.util.find_spec("pytorch_lightning") is None
