"""`fit`, `evaluate` and `predict`, against stock Keras. scripts/test runs this on Keras 2 and 3."""

import contextlib
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import ipu

import tremula
from graphs import assert_close, configure, numbers

keras, layers = tf.keras, tf.keras.layers
IS_SECOND = keras.Model.__module__.startswith("tf_keras")
X, Y = numbers(64, 6), numbers(64, 2)


def batches(size, x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size, drop_remainder=True)


def on_device():
    return ipu.ipu_strategy.IPUStrategy().scope()


def sequential(stage=lambda _: contextlib.nullcontext()):
    with stage(0):
        first = layers.Dense(5, "tanh")
    with stage(1):
        second = layers.Dense(2)
    return keras.Sequential([first, second])


def functional(stage=lambda _: contextlib.nullcontext()):
    x = keras.Input([6])
    with stage(0):
        hidden = layers.Dense(5, "tanh")(x)
    with stage(1):
        y = layers.Dense(2)(hidden)
    return keras.Model(x, y)


class Subclassed(keras.Model):
    def __init__(self, stage=lambda _: contextlib.nullcontext(), **kwargs):
        super().__init__(**kwargs)
        self.first, self.second, self.stage = layers.Dense(5, "tanh"), layers.Dense(2), stage

    def call(self, x):
        with self.stage(0):
            x = self.first(x)
        with self.stage(1):
            return self.second(x)

    def get_config(self):
        return {}


def prepared(model, steps=1, optimizer=None, **options):
    model(X[:4])
    model.set_weights([numbers(*w.shape) / 3 for w in model.get_weights()])
    optimizer = optimizer or keras.optimizers.Adam(0.05, epsilon=1e-3)
    model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=steps, **options)
    return model


def stock_weights(size, **options):
    model = prepared(sequential(), **options)
    model.fit(batches(size), epochs=2, verbose=0)
    return model.get_weights()


class Calls(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen, self.losses, self.threads = [], [], set()

    def on_train_batch_begin(self, step, logs=None):
        self.seen.append(step)

    def on_train_batch_end(self, step, logs=None):
        self.seen.append(step)
        self.losses.append(logs["loss"])
        self.threads.add(threading.current_thread())


@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_the_three_methods_equal_stock_keras(make):
    def results(model):
        options = {"epochs": 2, "shuffle": False, "validation_split": 0.25, "verbose": 0}
        history = model.fit(X, Y, 8, class_weight=None, sample_weight=abs(Y[:, 0]), **options)
        scores = model.evaluate(batches(8), verbose=0, return_dict=True)
        return history.history, scores, model.predict(X, 8, verbose=0), model.get_weights()

    expected = results(prepared(make(), 2))
    with on_device():
        model = prepared(make(), 2)
        assert_close(results(model), expected)
    assert tremula.inspect(model).compilations == 1


@pytest.mark.parametrize("steps", [1, 4])
def test_a_partial_batch_and_a_partial_execution(steps, capsys):
    def results(model):
        history = model.fit(X, Y, 10, epochs=2, shuffle=False, verbose=0)
        return history.history, model.predict(X, 10, verbose=0)

    expected = results(prepared(sequential()))
    with on_device():
        assert_close(results(prepared(sequential(), steps)), expected)
    assert "stock" not in capsys.readouterr().err


@pytest.mark.parametrize(("replicas", "count"), [(1, 4), (2, 1), (2, 2)])
def test_accumulation_and_replicas_equal_merged_batches(replicas, count):
    def optimizer(factor):
        return keras.optimizers.SGD(0.1 / factor, momentum=0.9, global_clipnorm=0.3 * factor)

    expected = stock_weights(4 * replicas * count, optimizer=optimizer(1))
    configure(replicas)
    with on_device():
        # Keras 2's current optimizers clip each replica's gradient.
        legacy = keras.optimizers.legacy.SGD if IS_SECOND else keras.optimizers.SGD
        own = legacy(0.1 / replicas, momentum=0.9, global_clipnorm=0.3 * replicas)
        model = prepared(sequential(), 4, own)
        model.set_gradient_accumulation_options(count, "mean")
        model.fit(batches(4), epochs=2, verbose=0)
    assert_close(model.get_weights(), expected)
    assert int(model.optimizer.iterations.numpy()) == 32 // replicas // count


@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_a_pipeline_with_replicas_equals_merged_batches(make):
    expected = stock_weights(16, optimizer=keras.optimizers.SGD(0.4))
    configure(4)
    with on_device():
        model = prepared(make(ipu.keras.PipelineStage), 4, keras.optimizers.SGD(0.1))
        with pytest.raises(ValueError, match="set_pipelining_options"):
            model.fit(batches(4), verbose=0)
        model.set_pipelining_options(2)
        model.fit(batches(4), epochs=2, verbose=0)
        assert_close(model.predict(batches(4), verbose=0), model(X))
    assert_close(model.get_weights(), expected)


JOB = """
import sys
import numpy as np, popdist.tensorflow, tensorflow as tf
from tensorflow.python import ipu

config = ipu.config.IPUConfig()
popdist.tensorflow.set_ipu_config(config)
config.configure_ipu_system()
process = popdist.getInstanceIndex()
x, y = (np.load(f"{name}.npy") for name in "xy")
data = tf.data.Dataset.from_tensor_slices((x, y)).batch(4, drop_remainder=True).shard(2, process)
with ipu.distributed.popdist_strategy.PopDistStrategy().scope():
    model = tf.keras.Sequential([tf.keras.layers.Dense(5, "tanh"), tf.keras.layers.Dense(2)])
    model.build((4, 6))
    first = model.get_weights()
    model.compile(tf.keras.optimizers.SGD(0.1), "mse", steps_per_execution=2)
    model.set_gradient_accumulation_options(2, "mean")
    model.fit(data, epochs=2, verbose=0)
gathered = ipu.distributed.allgather(ipu.distributed.allreduce(process + 1, "SUM") + process)
np.savez(f"{process}.npz", *first, *model.get_weights(), gathered)
"""


def test_two_processes_equal_merged_batches(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    poprun = [sys.executable, "-m", "popdist.poprun", "--num-instances=2", "--num-replicas=4"]
    subprocess.run([*poprun, sys.executable, "job.py"], cwd=tmp_path, check=True, timeout=300)
    first, second = (list(np.load(tmp_path / f"{k}.npz").values()) for k in (0, 1))
    assert_close(first, second, 0)
    model = prepared(sequential(), optimizer=keras.optimizers.SGD(0.1))
    model.set_weights(first[:4])
    model.fit(batches(32), epochs=2, verbose=0)
    assert_close(first[4:], [*model.get_weights(), np.array([3, 4])])


def test_callbacks_fire_for_each_execution_or_asynchronously_for_each_step():
    expected = Calls()
    prepared(sequential()).fit(batches(8), callbacks=[expected], verbose=0)
    for is_asynchronous in False, True:
        with on_device():
            model, calls = prepared(sequential(), 4), Calls()
            model.set_asynchronous_callbacks(is_asynchronous)
            model.fit(batches(8), callbacks=[calls], verbose=0)
        assert calls.seen == (expected.seen if is_asynchronous else [0, 3, 4, 7])
        assert_close(calls.losses, expected.losses if is_asynchronous else expected.losses[3::4])
        assert (threading.current_thread() in calls.threads) != is_asynchronous


def test_callbacks_may_change_the_model():
    class Meddling(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.set_weights([w / 2 for w in self.model.get_weights()])
            self.model.train_on_batch(X[:3], Y[:3])
            logs["sum"] = self.model.predict(X, verbose=0).sum()

    def history(model):
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))
        data = batches(8).repeat()
        return model.fit(
            data, epochs=3, steps_per_epoch=6, callbacks=[Meddling(), schedule], verbose=0
        ).history

    expected = history(prepared(sequential()))
    with on_device():
        steps = 1 if IS_SECOND else 3  # which Keras 2's train_on_batch needs
        assert_close(history(prepared(sequential(), steps)), expected)


def test_freezing_and_compiling_again_takes_effect():
    with on_device():
        model = prepared(functional())
        model.fit(batches(8), verbose=0)
        model.layers[1].trainable = False
        model.compile("sgd", "mse")
        before = model.get_weights()
        model.fit(batches(8), verbose=0)
    same = [np.array_equal(a, b) for a, b in zip(before, model.get_weights())]
    assert same == [True, True, False, False]


@pytest.mark.parametrize("method", ["NONE", "LIST", "SUM", "MEAN"])
def test_each_replica_keeps_its_own_metrics(method):
    stock = prepared(sequential())
    own = np.array([stock.evaluate(batches(4).shard(2, k), verbose=0)[0] for k in (0, 1)])
    configure(2)
    with on_device():
        model = prepared(sequential(), 2)
        model.set_replication_options(method)
        for _ in range(2):
            loss = model.evaluate(batches(4), verbose=0, return_dict=True)["loss"]
            assert_close(
                loss, {"NONE": own[1], "LIST": own, "SUM": own.sum(), "MEAN": own.mean()}[method]
            )


def test_dynamic_loss_scaling_sees_overflow():
    def trained():
        model = keras.Sequential([layers.Dense(2, dtype="mixed_float16")])
        inner = keras.optimizers.SGD(0.01)
        optimizer = keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=2.0**20)
        prepared(model, 4, optimizer).fit(batches(4), verbose=0)
        scale = optimizer.loss_scale if IS_SECOND else optimizer.dynamic_scale
        return scale.numpy(), model.get_weights()

    expected = trained()
    assert expected[0] < 2**20
    with on_device():
        assert_close(trained(), expected, 2e-3)


def test_a_custom_train_step_runs_on_the_engine():
    class Own(Subclassed):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return {"own": loss}

    with on_device():
        model = prepared(Own(), 4)
        model.set_gradient_accumulation_options(2, "mean")
        assert list(model.fit(batches(4), epochs=2, verbose=0).history) == ["own"]
    assert_close(model.get_weights(), stock_weights(8))


def test_what_cannot_compile_runs_on_stock_tensorflow_with_a_warning(capsys):
    def make():
        unique = layers.Lambda(
            lambda x: x + 0 * tf.reduce_sum(tf.linalg.eigvalsh(tf.eye(2) + x[0, 0])),
            output_shape=(6,),
        )
        return prepared(keras.Sequential([unique, sequential()]), 2)

    expected = make().fit(batches(8), verbose=0).history
    with on_device():
        model = make()
        assert_close(model.fit(batches(8), verbose=0).history, expected)
        assert "stock TensorFlow" in capsys.readouterr().err
        model.fit(((X, Y) for _ in range(8)), steps_per_epoch=2, verbose=0)
        assert "Pass arrays or a tf.data.Dataset" in capsys.readouterr().err
        model.set_gradient_accumulation_options(2)
        with pytest.raises(tf.errors.OpError, match="compile"):
            model.fit(batches(8), verbose=0)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x": batches(8).repeat()}, ValueError, "length is unknown"),
        ({"x": batches(8), "steps_per_epoch": 6, "epochs": 2}, ValueError, "too few"),
        ({"x": batches(8), "steps_per_epoch": 3}, RuntimeError, "must be a multiple"),
        ({"x": batches(8), "steps_per_epoch": 7}, ValueError, "must be a multiple"),
        ({"x": X, "y": Y, "batch_size": 20}, ValueError, "drop_remainder"),
    ],
)
def test_steps_that_do_not_fit_are_refused(arguments, error, words):
    with on_device():
        model = prepared(sequential(), 4)
        model.set_gradient_accumulation_options(2)
        before = model.get_weights()
        with pytest.raises(error, match=f"{words}.*test_keras.py"):
            model.fit(**arguments, verbose=0)
    assert_close(model.get_weights(), before, 0)


def test_stages_are_listed_assigned_and_checked():
    with on_device():
        x = keras.Input([6])
        shared = layers.Dense(6)
        model = keras.Model(x, functional()(shared(shared(x))))
        first, second, nested = listed = model.get_pipeline_stage_assignment()
        assert [(a.layer, a.node_index) for a in (first, second)] == [(shared, 0), (shared, 1)]
        assert second.inbound_layers == [shared]
        calls = [first, second, *nested.pipeline_stage_assignments]
        for stages, words in ([0, None, 1, 1], "each needs one"), ([1, 0, 1, 1], "later stage"):
            for call, stage in zip(calls, stages):
                call.pipeline_stage = stage
            with pytest.raises(ValueError, match=words):
                model.set_pipeline_stage_assignment(listed)
        with pytest.raises(ValueError, match="in their order"):
            model.set_pipeline_stage_assignment(listed[::-1])
        first.pipeline_stage = 0
        model.set_pipeline_stage_assignment(listed)
        lines = []
        model.print_pipeline_stage_assignment_summary(print_fn=lines.append)
        assert [line[-1] for line in lines[3:]] == list("0011")
        model.reset_pipeline_stage_assignment()
        assert model.get_pipeline_stage_assignment()[0].pipeline_stage is None


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "folder"] if IS_SECOND else ["m.keras"])
@pytest.mark.parametrize("make", [sequential, functional])
def test_a_saved_model_resumes_with_its_settings(make, name, tmp_path):
    configure(2)
    with on_device():
        model = prepared(make(ipu.keras.PipelineStage), 4, keras.optimizers.SGD(0.1))
        model.set_pipelining_options(4, gradient_accumulation_reduction_method="mean")
        model.fit(batches(4), verbose=0)
        model.save(str(tmp_path / name))
        loaded = keras.models.load_model(str(tmp_path / name))
        loaded.compile(loaded.optimizer, "mse", steps_per_execution=4)
        loaded.fit(batches(4), verbose=0)
    assert_close(loaded.get_weights(), stock_weights(16, optimizer=keras.optimizers.SGD(0.1)))


@pytest.mark.parametrize("name", ["m.keras", "folder"] if IS_SECOND else ["m.keras"])
def test_a_saved_subclass_goes_on_accumulating(name, tmp_path):
    with on_device():
        model = prepared(Subclassed(), 4, keras.optimizers.SGD(0.1))
        model.set_gradient_accumulation_options(4, "mean")
        model.fit(batches(4), verbose=0)
        model.save(str(tmp_path / name))
        loaded = keras.models.load_model(str(tmp_path / name), {"Subclassed": Subclassed})
        loaded.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=4)
        loaded.fit(batches(4), verbose=0)
    assert_close(loaded.get_weights(), stock_weights(16, optimizer=keras.optimizers.SGD(0.1)))


def test_an_export_is_an_ordinary_saved_model(tmp_path):
    with on_device():
        model = prepared(functional())
        model.fit(batches(8), verbose=0)
        model.export_for_ipu_serving(str(tmp_path / "m"), 64, "y", postprocessing_step=tf.tanh)
    served = tf.saved_model.load(str(tmp_path / "m"))
    assert_close(served.signatures["serving_default"](tf.constant(X))["y"], np.tanh(model(X)))


def test_small_helpers():
    image = np.arange(6, dtype=np.uint8).reshape(1, 1, 2, 3)
    normal = ipu.image_ops.normalise_image(tf.constant(image), [1, 2, 3], [2, 2, 4], 0.5)
    assert normal.numpy().tolist() == [[[[-2, -3, -8, 0], [1, 0, -2, 0]]]]
    text = ipu.dataset_benchmark.dataset_benchmark(batches(8), 2, 4, print_stats=False)
    assert [e["total_bytes_processed"] for e in json.loads(text.numpy()[0])["epochs"]] == [1024] * 2
    with pytest.raises(NotImplementedError, match=r"IPUEstimator.*Use Keras"):
        ipu.ipu_estimator.IPUEstimator()
    with pytest.raises(NotImplementedError, match=r"create_host_embedding.*in a variable"):
        ipu.embedding_ops.create_host_embedding("table", [8, 2], tf.float32)
    assert keras.ipu.PipelineStage is ipu.keras.PipelineStage


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 4}, {"batch_size": 8}])
def test_arrays_are_cut_into_stock_batches(options):
    stock = prepared(sequential())
    stock.fit(X, Y, shuffle=False, verbose=0, **options)
    with on_device():
        model = prepared(sequential())
        model.fit(X, Y, shuffle=False, verbose=0, **options)
    assert int(model.optimizer.iterations) == int(stock.optimizer.iterations) > 1
    assert_close(model.get_weights(), stock.get_weights())


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_stock_recurrent_layers_train_on_the_engine(kind, monkeypatch):
    monkeypatch.setenv("TREMULA_STRICT", "1")

    def weights():
        model = prepared(keras.Sequential([layers.Reshape([3, 2]), kind(2)]), steps=2)
        model.fit(batches(16), verbose=0)
        return model.get_weights()

    with on_device():
        ours = weights()
    assert_close(ours, weights())


def test_a_model_is_called_with_the_weights_that_fit_has_left():
    with on_device():
        model = sequential()
        model.compile("sgd", "mse", steps_per_execution=2)
        model.fit(batches(8), epochs=2, verbose=0)
    called = model(X)
    first, first_bias, second, second_bias = model.get_weights()
    assert_close(called, np.tanh(X @ first + first_bias) @ second + second_bias)
