import os

import pytest
import tensorflow as tf
from tensorflow.python import ipu


@pytest.fixture(autouse=True, scope="session")
def _own_cache_and_device(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TREMULA_DEVICE", os.environ.get("TREMULA_DEVICE") or "cpu")
        yield


@pytest.fixture(autouse=True)
def _unconfigured():
    ipu.config.reset_ipu_configuration()
    ipu.utils.reset_ipu_seed(0)


@pytest.fixture
def session():
    """Of a new default graph, as TensorFlow 1 had."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as opened:
        yield opened
