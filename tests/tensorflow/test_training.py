"""Training on the engine follows stock TensorFlow step for step."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python import ipu

import tremula
from graphs import (
    assert_close,
    compiled,
    configure,
    infeed_of,
    new_outfeed,
    numbers,
    start,
    variable,
)

IMAGES = numbers(48, 4, 8, 8, 1)
LABELS = (np.arange(48 * 4).reshape(48, 4) * 7 % 3).astype(np.int32)


def features(images, labels):
    x = tf.nn.conv2d(images, variable("filter", numbers(3, 3, 1, 4) / 3), 1, "SAME")
    return tf.reshape(tf.nn.max_pool(tf.nn.relu(x), 2, 2, "VALID"), [4, -1]), labels


def classify(x, labels):
    logits = x @ variable("w", numbers(64, 3) / 8) + variable("b", np.zeros(3, "f"))
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )


def adam():
    return tf.train.AdamOptimizer(0.01)


def stock(make_optimizer, accumulation, replicas, steps):
    """The losses by step and replica, and the final weights."""
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = tf.placeholder(tf.float32, IMAGES.shape[1:]), tf.placeholder(tf.int32, [4])
        loss, weights = classify(*features(*inputs)), tf.trainable_variables()
        gradients = tf.gradients(loss, weights)
        sums = [tf.placeholder(tf.float32, w.shape) for w in weights]
        update = make_optimizer().apply_gradients(zip(sums, weights))
        start(session)
        losses, pending = [], []
        for k in range(steps * replicas):
            value, own = session.run((loss, gradients), dict(zip(inputs, (IMAGES[k], LABELS[k]))))
            losses.append(value)
            pending.append(own)
            if len(pending) == accumulation * replicas:
                session.run(update, {s: sum(g) / replicas for s, g in zip(sums, zip(*pending))})
                pending = []
        return np.reshape(losses, (steps, replicas)).squeeze(), session.run(weights)


def check(session, region, infeed, outfeed, runs, expected):
    start(session, infeed)
    for _ in range(runs):
        session.run(region)
    losses = tf.nest.flatten(session.run(outfeed.dequeue()))[0]
    assert_close((losses, session.run(tf.trainable_variables())), expected)
    assert tremula.inspect(region).compilations == 1


def training_loop(optimizer, steps):
    infeed, outfeed = infeed_of((IMAGES, LABELS)), new_outfeed()

    def body(images, labels):
        loss = classify(*features(images, labels))
        step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
        return step, outfeed.enqueue(loss)

    return compiled(lambda: ipu.loops.repeat(steps, body, [], infeed)), infeed, outfeed


@pytest.mark.parametrize(
    "make",
    [
        adam,
        lambda: tf.train.MomentumOptimizer(0.05, 0.9, use_nesterov=True),
        lambda: tf.train.RMSPropOptimizer(0.01, centered=True),
        lambda: tf.train.AdagradOptimizer(0.1),
    ],
)
def test_optimizers(make, session):
    check(session, *training_loop(make(), 6), 2, stock(make, 1, 1, 12))
    assert session.run(tf.train.get_global_step()) == 12


@pytest.mark.parametrize(
    ("steps", "count", "replicas"), [(6, 3, 1), (4, 3, 1), (4, 1, 4), (4, 2, 3), (2, 3, 2)]
)
def test_accumulation_and_replicas(steps, count, replicas, session):
    configure(replicas)
    optimizer = ipu.optimizers.CrossReplicaGradientAccumulationOptimizerV2(adam(), count)
    check(session, *training_loop(optimizer, steps), 3, stock(adam, count, replicas, 3 * steps))
    assert session.run(tf.train.get_global_step()) == 3 * steps // count


@pytest.mark.parametrize(
    ("count", "ipus", "recompute"), [(4, 2, False), (3, 4, True), (1, 2, False)]
)
def test_pipelines(count, ipus, recompute, session):
    infeed, outfeed = infeed_of((IMAGES, LABELS)), new_outfeed()

    def optimize(loss):
        optimizer = ipu.optimizers.CrossReplicaOptimizer(adam())
        return ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    region = compiled(
        lambda: ipu.pipelining_ops.pipeline(
            [features, classify],
            count,
            repeat_count=2,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=optimize,
        )
    )
    config = ipu.utils.set_recomputation_options(ipu.utils.create_ipu_config(), recompute)
    ipu.utils.configure_ipu_system(ipu.utils.auto_select_ipus(config, ipus))
    check(session, region, infeed, outfeed, 2, stock(adam, count, ipus // 2, 4 * count))


def test_a_pipeline_counts_and_accumulates_its_outfeed(session):
    configure(1)
    infeed, outfeed = infeed_of(np.arange(6, dtype="f")), new_outfeed()

    def first(scale, x):
        with tf.variable_scope("layer"):
            assert tf.get_default_graph().get_name_scope() == "layer"
        return x * scale, ipu.internal_ops.get_current_iteration_counter()

    def second(x, place):
        with tf.variable_scope("layer"):
            assert tf.get_default_graph().get_name_scope() == "layer"
        return {"x": x, "place": place, "seen": tf.identity(variable("seen", 0).assign_add(1))}

    queues = {"infeed_queue": infeed, "outfeed_queue": outfeed, "accumulate_outfeed": True}
    region = compiled(
        lambda: ipu.pipelining_ops.pipeline(
            [first, second], 3, repeat_count=2, inputs=10.0, device_mapping=[0, 0], **queues
        )
    )
    start(session, infeed)
    session.run(region)
    expected = {"x": [30.0, 120.0], "place": [3, 3], "seen": [6, 15]}
    assert {k: v.tolist() for k, v in session.run(outfeed.dequeue()).items()} == expected


def test_checkpoints_hold_what_the_engine_trained(session, tmp_path):
    region, infeed, outfeed = training_loop(adam(), 4)
    saver, dequeue = tf.train.Saver(), outfeed.dequeue()
    assert {"w:0", "w/Adam:0", "beta1_power:0"} <= {v.name for v in tf.global_variables()}

    def from_checkpoint():
        session.run(infeed.initializer)
        session.run(region)
        return session.run(dequeue)

    start(session)
    first = from_checkpoint()
    path = saver.save(session, str(tmp_path / "model"))
    second = from_checkpoint()
    saver.restore(session, path)
    assert (from_checkpoint() == second).all()
    assert second.mean() < first.mean()


def test_an_update_that_nothing_depends_on_does_not_run(session):
    def body(total):
        weight = variable("w", 2.0)
        tf.train.GradientDescentOptimizer(1).minimize(weight * weight)
        return total + weight

    def evaluate():
        variable("w", 2.0).assign(100.0)
        return ipu.loops.repeat(3, body, [0.0])

    result = compiled(evaluate)
    start(session)
    assert session.run(result) == [6]
    assert session.run(variable("w", 0.0)) == 2


def test_variables_start_from_tensors_and_regularizers_train(session):
    def step():
        variable("w", tf.ones([3]) * 2, regularizer=tf.nn.l2_loss)
        other = tf.Variable(tf.fill([2], 5.0))
        loss = tf.losses.get_regularization_loss() + tf.reduce_sum(other)
        return tf.train.GradientDescentOptimizer(0.25).minimize(loss)

    region = compiled(step)
    start(session)
    session.run(region)
    assert_close(session.run(tf.trainable_variables()), [np.full(3, 1.5), np.full(2, 4.75)])
