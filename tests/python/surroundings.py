"""Fixtures that both front ends' tests run under."""

import os
import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def own_cache_and_device(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TREMULA_DEVICE", os.environ.get("TREMULA_DEVICE") or "cpu")
        yield


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_as_in_a_terminal():
    """A shell starts a background job with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
