"""TensorFlow 2."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import ipu

import tremula
from graphs import assert_close, configure, new_outfeed, numbers

DATA = tf.data.Dataset.from_tensor_slices((numbers(8, 4, 6), numbers(8, 4, 1)))


def make_step():
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [layers.Dense(5, "tanh"), layers.BatchNormalization(), layers.Dense(1)]
    )
    optimizer = tf.keras.optimizers.Adam(0.05, epsilon=1e-3)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    return model, step


def test_a_keras_model_trains_as_it_does_eagerly():
    reference, eager_step = make_step()
    expected = [eager_step(*batch) for batch in DATA.repeat(2)]
    strategy, outfeed = ipu.ipu_strategy.IPUStrategy(), new_outfeed()
    with strategy.scope():
        model, step = make_step()

        @tf.function(jit_compile=True)
        def train(iterator, steps):
            for _ in tf.range(steps):
                outfeed.enqueue(step(*next(iterator)))

        for _ in range(2):
            assert strategy.run(train, args=(iter(DATA), 8)) is None
    assert_close(list(outfeed), expected)
    assert_close(model.get_weights(), reference.get_weights())
    assert tremula.inspect(strategy).compilations == 1


def test_results_replicas_and_a_dry_iterator():
    configure(2)
    strategy, total = ipu.ipu_strategy.IPUStrategy(), tf.Variable(0, dtype=tf.int64)

    @tf.function
    def add(iterator, steps, scale):
        for _ in tf.range(steps):
            total.assign_add(ipu.cross_replica_ops.cross_replica_sum(next(iterator)))
        return {"scaled": total * scale}

    with strategy.scope():
        iterator = iter(tf.data.Dataset.range(7))
        assert next(iterator) == 0
        assert strategy.run(add, [iterator, tf.constant(2)], {"scale": 10}) == {"scaled": 100}
        with pytest.raises(tf.errors.OutOfRangeError, match="ended after 7"):
            strategy.run(add, [iterator, tf.constant(2)], {"scale": 10})
        assert [len(x) for x in tf.data.Dataset.range(3).batch(2)] == [2, 1]
    assert total.numpy() == 10


def test_iterators_that_cannot_be_infeeds():
    strategy = ipu.ipu_strategy.IPUStrategy()

    @tf.function
    def exhaust(iterator):
        for _ in iterator:
            pass

    with pytest.raises(TypeError, match="under the strategy's scope"):
        strategy.run(exhaust, [iter(DATA)])
    with strategy.scope(), pytest.raises(TypeError, match="no end"):
        strategy.run(exhaust, [iter(DATA)])


def test_keras_dropout_draws_anew():
    strategy, dropout = ipu.ipu_strategy.IPUStrategy(), tf.keras.layers.Dropout(0.5)
    drop = tf.function(lambda x: dropout(x, training=True))
    first, second = (strategy.run(drop, [np.ones(1000, "f")]).numpy() for _ in range(2))
    assert 0.4 < (first != second).mean() < 0.6


def test_keras_extensions_say_that_they_are_missing(capsys):
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
        with pytest.raises(NotImplementedError, match="Keras extensions"):
            model.set_gradient_accumulation_options(4)
        with pytest.raises(NotImplementedError, match="PipelineStage"):
            ipu.keras.PipelineStage(0)
        model.predict(np.ones((2, 2)), verbose=0)
    assert "Model.predict runs on stock TensorFlow" in capsys.readouterr().err
