import logging

import pytest
import torch

import poptorch
from surroundings import ctrl_c_as_in_a_terminal, own_cache_and_device  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def log():
    """The messages that Tremula logs during the test."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    poptorch.logger.addHandler(handler)
    yield messages
    poptorch.logger.removeHandler(handler)
    poptorch.setLogLevel("WARN")
