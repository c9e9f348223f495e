import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import ipu


def numbers(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def configure(ipus=1, **flags):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    for name, value in flags.items():
        setattr(config.floating_point_behaviour, name, value)
    config.configure_ipu_system()


def compiled(computation, inputs=None):
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        return ipu.ipu_compiler.compile(computation, inputs)


def infeed_of(data, *args, **kwargs):
    dataset = tf.data.Dataset.from_tensor_slices(data)
    return ipu.ipu_infeed_queue.IPUInfeedQueue(dataset, *args, **kwargs)


def new_outfeed(*args, **kwargs):
    return ipu.ipu_outfeed_queue.IPUOutfeedQueue(*args, **kwargs)


def start(session, *infeeds):
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    session.run([infeed.initializer for infeed in infeeds])


def variable(name, value, **kwargs):
    with tf.variable_scope("", reuse=tf.AUTO_REUSE, use_resource=True):
        return tf.get_variable(name, initializer=value, **kwargs)


def assert_close(actual, expected, tolerance=1e-4):
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected)):
        a, b = np.asarray(a), np.asarray(b)
        assert a.shape == b.shape
        if a.dtype.kind in "iub":
            np.testing.assert_array_equal(a, b)
        else:
            np.testing.assert_allclose(a.astype("f8"), b.astype("f8"), tolerance, tolerance)
