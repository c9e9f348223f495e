import logging
import os

import pytest
import torch

import poptorch


@pytest.fixture(autouse=True, scope="session")
def _own_cache_and_device(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TREMULA_DEVICE", os.environ.get("TREMULA_DEVICE") or "cpu")
        yield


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
