"""Variables stay in the store between runs, and still read as TensorFlow's own."""

import copy
import gc

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import ipu

from graphs import configure
from tremula.core.store import Store
from tremula.tensorflow import sessions


def counting(dtype=tf.float32):
    total, strategy = tf.Variable(tf.zeros(3, dtype)), ipu.ipu_strategy.IPUStrategy()
    add = tf.function(lambda: tf.reduce_sum(total.assign_add(tf.ones(3, dtype))))
    return total, lambda: float(strategy.run(add))


def test_runs_in_a_row_copy_nothing(monkeypatch):
    total, run = counting()
    run()
    with monkeypatch.context() as patches:
        patches.delattr(Store, "read_into")
        patches.delattr(tf.raw_ops, "ReadVariableOp")
        patches.delattr(sessions, "restoring_errors")  # as a run in a graph needs
        assert [run(), run()] == [6, 9]
    assert total.numpy().tolist() == [3, 3, 3]


def through_a_checkpoint(variable, folder):
    return tf.train.load_variable(
        tf.train.Checkpoint(v=variable).save(folder / "c"), "v/.ATTRIBUTES/VARIABLE_VALUE"
    )


def through_a_saved_model(variable, folder):
    tf.saved_model.save(tf.train.Checkpoint(v=variable), folder)
    return tf.saved_model.load(folder).v.numpy()


def through_a_gradient(variable, _):
    with tf.GradientTape() as tape:
        half_square = tf.nn.l2_loss(variable)
    return tape.gradient(half_square, variable)


READS = {
    "arithmetic": lambda v, _: v * 1,
    "as the only input": lambda v, _: tf.nn.relu(v),
    "as the second input": lambda v, _: tf.ones(3) * v,
    "in a list": lambda v, _: tf.raw_ops.Pack(values=[v])[0],
    "last in a list": lambda v, _: tf.raw_ops.AddN(inputs=(tf.zeros(3), v)),
    "gradient": through_a_gradient,
    "handle": lambda v, _: tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype),
    "copy": lambda v, _: copy.deepcopy(v).numpy(),
    "saved model": through_a_saved_model,
    "gather": lambda v, _: tf.gather(v, [0, 1, 2]),
    "function": lambda v, _: tf.function(lambda: v * 1)(),
    "argument": lambda v, _: tf.function(lambda x: x * 1, jit_compile=True)(v),
    "dataset": lambda v, _: next(iter(tf.data.Dataset.range(1).map(lambda _: v * 1))),
    "another region": lambda v, _: ipu.ipu_strategy.IPUStrategy().run(lambda: v * 1),
    "checkpoint": through_a_checkpoint,
}


@pytest.mark.parametrize("name", READS)
def test_every_read_is_up_to_date(name, tmp_path):
    total, run = counting()
    for wanted in 1, 2:
        run()
        assert np.array(READS[name](total, tmp_path)).tolist() == [wanted] * 3


WRITES = {
    "assign": lambda v: v.assign([11, 1, 1]),
    "add": lambda v: v.assign_add([10, 0, 0]),
    "scatter": lambda v: v.scatter_nd_add([[0]], [10]),
    "slice": lambda v: v[0].assign(11),
    "function": lambda v: tf.function(lambda: v.assign_add([10, 0, 0]))(),
    "another region": lambda v: ipu.ipu_strategy.IPUStrategy().run(
        lambda: v.assign_add([10, 0, 0])
    ),
}


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
@pytest.mark.parametrize("name", WRITES)
def test_every_write_reaches_the_next_run(name, dtype):
    total, run = counting(dtype)
    run()
    WRITES[name](total)
    assert run() == 16


ALIASES = {
    "identity": lambda v: tf.identity(v.handle),
    "raw operation": lambda v: tf.raw_ops.Identity(input=v.handle),
    "function": lambda v: tf.function(lambda: v.handle)(),
}


@pytest.mark.parametrize("name", ALIASES)
def test_another_handle_reads_and_writes_the_same_variable(name):
    total, run = counting()
    handle = ALIASES[name](total)
    run()
    assert tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32).numpy().tolist() == [1] * 3
    tf.raw_ops.AssignAddVariableOp(resource=handle, value=tf.ones(3))
    assert run() == 9


def test_a_read_by_the_fast_path_needs_no_copy_to_the_store(monkeypatch):
    total, run = counting()
    run()
    tf.reduce_sum(total)
    monkeypatch.delattr(Store, "write")
    assert run() == 6


@pytest.mark.parametrize("wrap", [lambda make: make, tf.function])
def test_a_dataset_that_was_made_earlier_sees_new_values(wrap):
    total, run = counting()
    dataset = wrap(lambda: tf.data.Dataset.range(1).map(lambda _: total * 1))()
    run()
    assert next(iter(dataset)).numpy().tolist() == [1, 1, 1]


def test_values_outlive_their_strategy():
    total, run = counting()
    run()
    del run
    gc.collect()
    assert total.numpy().tolist() == [1, 1, 1]


def test_a_new_number_of_replicas_goes_on_from_the_same_values():
    _, run = counting()
    run()
    configure(2)
    assert run() == 6
