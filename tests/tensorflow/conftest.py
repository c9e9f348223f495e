import pytest
import tensorflow as tf
from tensorflow.python import ipu

from surroundings import ctrl_c_as_in_a_terminal, own_cache_and_device  # noqa: F401


@pytest.fixture(autouse=True)
def _unconfigured():
    ipu.config.reset_ipu_configuration()
    ipu.utils.reset_ipu_seed(0)


@pytest.fixture
def session():
    """Of a new default graph, as TensorFlow 1 had."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as opened:
        yield opened
