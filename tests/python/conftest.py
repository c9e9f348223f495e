import math
import os

import pytest
import torch

import poptorch
from support import logged
from surroundings import ctrl_c_as_in_a_terminal, own_cache_and_device  # noqa: F401
from tremula.torch.compile.budget import Budget


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    """The references run on the CPU, which rounds nothing to it."""
    if os.environ["TREMULA_DEVICE"] != "cpu":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def unlimited_budget(monkeypatch):
    """Tests make too few calls to earn their programs."""
    monkeypatch.setattr(Budget, "START", math.inf)


@pytest.fixture
def no_cache(monkeypatch):
    """An earlier test may have compiled the same program, and a hit skips phases."""
    monkeypatch.setenv("TREMULA_NO_CACHE", "1")


@pytest.fixture
def log():
    with logged() as messages:
        yield messages
    poptorch.setLogLevel("WARN")
