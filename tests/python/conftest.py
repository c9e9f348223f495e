import pytest
import torch

import poptorch
from support import logged
from surroundings import ctrl_c_as_in_a_terminal, own_cache_and_device  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def log():
    with logged() as messages:
        yield messages
    poptorch.setLogLevel("WARN")
