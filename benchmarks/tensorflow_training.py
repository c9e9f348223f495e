"""Training with TensorFlow's IPU API, against stock TensorFlow and its XLA.

Stock TensorFlow gets the better of two hand ports: the loop inside one tf.function, and one call
for each step. All contenders read the same dataset.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python import ipu
from timing import Call, seconds_per_call

import tremula
from tremula.tensorflow import sparse

STEPS = 50
random = np.random.default_rng(0)


def numbers(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


class Workload(NamedTuple):
    loss: Callable[..., tf.Tensor]
    weights: list[tf.Variable]
    optimizer: Any
    batch: tuple[np.ndarray, ...]


def classifier(layers: list[Any], *shape: int) -> Workload:
    model = tf.keras.Sequential([tf.keras.Input(shape[1:]), *layers, tf.keras.layers.Dense(10)])

    def loss(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        scores = model(x, training=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores))

    batch = numbers(*shape), random.integers(10, size=shape[0], dtype=np.int32)
    return Workload(loss, model.trainable_variables, tf.keras.optimizers.Adam(), batch)


def small_cnn() -> Workload:
    k = tf.keras.layers
    convolutions = [
        k.Conv2D(32, 3, activation="relu"),
        k.MaxPool2D(),
        k.Conv2D(64, 3, activation="relu"),
    ]
    return classifier(
        [*convolutions, k.MaxPool2D(), k.Flatten(), k.Dense(128, "relu")], 64, 28, 28, 1
    )


def normalized_cnn() -> Workload:
    k, layers = tf.keras.layers, []
    for width, stride in (32, 1), (64, 2), (64, 1), (128, 2), (128, 1):
        layers += [
            k.Conv2D(width, 3, stride, "same", use_bias=False),
            k.BatchNormalization(),
            k.ReLU(),
        ]
    return classifier([*layers, k.GlobalAveragePooling2D()], 32, 32, 32, 3)


def autoencoder() -> Workload:
    """For ratings, of which few are known."""
    items, k = 6000, tf.keras.layers
    layers = [k.Dense(width, "selu") for width in (128, 256, 256, 256, 128, items)]
    model = tf.keras.Sequential([tf.keras.Input([items]), *layers])

    def loss(ratings: tf.Tensor) -> tf.Tensor:
        known = tf.sign(ratings)
        return tf.reduce_sum(known * (model(ratings) - ratings) ** 2) / tf.reduce_sum(known)

    ratings = random.integers(1, 6, (64, items)) * (random.random((64, items)) < 0.01)
    optimizer = tf.keras.optimizers.SGD(1e-3, momentum=0.9)
    return Workload(loss, model.trainable_variables, optimizer, (ratings.astype("f"),))


def wide_layer(density: float, width: int = 2048, block: int = 16, samples: int = 128) -> Workload:
    """Its input has a bias, so that both of its gradients are needed."""
    bias, side = tf.Variable(numbers(width)), width // block
    if density == 1:
        weights = tf.Variable(numbers(width, width) / width)
    else:
        places = random.choice(side**2, round(density * side**2), replace=False)
        encoded = sparse.encode(
            *np.divmod(places, side), numbers(len(places), block, block) / width
        )
        pattern, weights = map(tf.Variable, encoded)

    def loss(x: tf.Tensor) -> tf.Tensor:
        x += bias
        y = x @ weights if density == 1 else sparse.matmul(x, pattern, weights, width, block)
        return tf.reduce_mean(tf.nn.relu(y) ** 2)

    return Workload(
        loss, [bias, weights], tf.keras.optimizers.SGD(1e-3), (numbers(samples, width),)
    )


def step_and_data(workload: Workload) -> tuple[Callable[..., None], Any]:
    workload.optimizer.build(workload.weights)

    def step(*batch: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = workload.loss(*batch)
        workload.optimizer.apply(tape.gradient(loss, workload.weights), workload.weights)

    return step, tf.data.Dataset.from_tensors(workload.batch).repeat()


def looped(step: Callable[..., None]) -> Any:
    @tf.function
    def train(iterator: Any) -> None:
        for _ in tf.range(STEPS):
            step(*next(iterator))

    return train


def stock(workload: Workload, xla: bool, in_graph: bool) -> Call:
    plain, dataset = step_and_data(workload)
    step, iterator = tf.function(plain, jit_compile=xla), iter(dataset)
    train = looped(step)
    return lambda: train(iterator) if in_graph else [step(*next(iterator)) for _ in range(STEPS)]


def ours(workload: Workload, shows_profile: bool) -> Call:
    step, dataset = step_and_data(workload)
    strategy, train = ipu.ipu_strategy.IPUStrategy(), looped(step)
    with strategy.scope():
        iterator = iter(dataset)
    strategy.run(train, [iterator])
    if shows_profile:
        with tremula.profile(strategy) as profile:
            strategy.run(train, [iterator])
        print(profile)
    return lambda: strategy.run(train, [iterator])


def report(name: str, calls: dict[str, Call]) -> None:
    seconds = seconds_per_call(calls, rounds=3)
    times = ", ".join(f"{who} {s / STEPS * 1e3:.2f}" for who, s in seconds.items())
    first, *others = seconds.values()
    print(f"{name}: {min(others) / first:.2f} times as fast. ms a step: {times}", flush=True)


def main() -> None:
    models = {make.__name__: make for make in (small_cnn, normalized_cnn, autoencoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*models, "sparse"])
    parser.add_argument("--profile", action="store_true", help="also show Tremula's kernels")
    args = parser.parse_args()
    for name, make in models.items():
        if args.only in (None, name):
            calls = {"Tremula": ours(make(), args.profile)}
            for xla in False, True:
                who = "XLA" if xla else "TensorFlow"
                calls |= {
                    who: stock(make(), xla, True),
                    f"{who} by steps": stock(make(), xla, False),
                }
            report(name, calls)
    if args.only in (None, "sparse"):
        densities = {"5% of blocks": 0.05, "dense": 1}
        report("sparse", {k: ours(wide_layer(d), args.profile) for k, d in densities.items()})


if __name__ == "__main__":
    main()
