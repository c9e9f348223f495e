"""Trains a 90% sparse network on Fashion-MNIST with TensorFlow's IPU API, by prune and regrow.

After each run of the training loop, the smallest weights make way for new ones where the dense
gradient is largest (RigL; Evci and others, 2020). The pattern is a variable, so the loop compiles
only once.
"""

import argparse
import gzip
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import ipu

import tremula
from tremula.tensorflow import sparse

DENSITY, WIDTHS = 0.1, (784, 512, 128, 10)
MICRO_BATCH, ACCUMULATION, UPDATES_PER_RUN = 32, 4, 150
LEARNING_RATE, MOST_PRUNED = 4e-3, 0.3


class SparseLayer:
    def __init__(self, name: str, depth: int, width: int, random: np.random.Generator) -> None:
        self.name, self.shape = name, (depth, width)
        places = random.choice(depth * width, round(DENSITY * depth * width), replace=False)
        values = random.normal(0, math.sqrt(2 / (DENSITY * depth)), len(places)).astype("f")
        pattern, values = sparse.encode(*np.divmod(places, width), values)
        self.pattern = tf.get_variable(f"{name}/pattern", initializer=pattern, trainable=False)
        self.values = tf.get_variable(f"{name}/values", initializer=values)
        self.bias = tf.get_variable(f"{name}/bias", initializer=np.zeros(width, "f"))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        self.x, self.y = x, sparse.matmul(x, self.pattern, self.values, self.shape[1])
        return self.y + self.bias

    def dense_gradient(self, loss: tf.Tensor) -> tf.Tensor:
        return tf.matmul(self.x, tf.gradients(loss, self.y)[0], transpose_a=True)

    def prune_and_grow(
        self, session: Any, optimizer: Any, gradient: np.ndarray, share: float
    ) -> None:
        variables = [self.values, *(optimizer.get_slot(self.values, name) for name in "mv")]
        pattern, arrays = session.run([self.pattern, variables])
        decoded = [sparse.decode(pattern, array) for array in arrays]
        rows, columns, values = decoded[0]
        count = int(share * len(values))
        kept = np.argsort(abs(values))[count:]
        promise = abs(gradient)
        promise[rows[kept], columns[kept]] = -1
        grown = np.divmod(np.argsort(-promise, axis=None)[:count], self.shape[1])
        rows, columns = np.append(rows[kept], grown[0]), np.append(columns[kept], grown[1])
        for variable, (*_, old) in zip(variables, decoded):
            # A new weight starts at zero, with the usual size of Adam's second moment.
            start = old.mean() if variable is variables[2] else 0
            pattern, new = sparse.encode(
                rows, columns, np.pad(old[kept], (0, count), constant_values=start)
            )
            session.run(variable.initializer, {variable.initializer.inputs[1]: new})
        session.run(self.pattern.initializer, {self.pattern.initializer.inputs[1]: pattern})


class Network:
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.layers = [SparseLayer(f"layer{k}", WIDTHS[k], WIDTHS[k + 1], random) for k in range(3)]
        self.rate = tf.placeholder(tf.float32, [])
        self.optimizer = tf.train.AdamOptimizer(self.rate)
        self.gradients = ipu.ipu_outfeed_queue.IPUOutfeedQueue(
            ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST
        )

    def first_stage(self, images: tf.Tensor, labels: Any) -> tuple[tf.Tensor, Any]:
        return tf.nn.relu(self.layers[0](tf.cast(images, tf.float32) / 127.5 - 1)), labels

    def scores(self, hidden: tf.Tensor) -> tf.Tensor:
        return self.layers[2](tf.nn.relu(self.layers[1](hidden)))

    def second_stage(self, hidden: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.losses.sparse_softmax_cross_entropy(labels, self.scores(hidden))

    def send_gradients(self, loss: tf.Tensor) -> tf.Operation:
        """The queue keeps only the last, so the compiler does not compute the others."""
        return self.gradients.enqueue([layer.dense_gradient(loss) for layer in self.layers])

    def plain_loop(self, infeed: Any) -> tf.Operation:
        optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(self.optimizer, ACCUMULATION)

        def step(images: tf.Tensor, labels: tf.Tensor) -> Any:
            loss = self.second_stage(*self.first_stage(images, labels))
            return self.send_gradients(loss), optimizer.minimize(loss)

        return ipu.loops.repeat(UPDATES_PER_RUN * ACCUMULATION, step, [], infeed)

    def pipeline(self, infeed: Any) -> tf.Operation:
        def optimize(loss: tf.Tensor) -> Any:
            self.send_gradients(loss)
            return ipu.pipelining_ops.OptimizerFunctionOutput(self.optimizer, loss)

        return ipu.pipelining_ops.pipeline(
            [self.first_stage, self.second_stage],
            ACCUMULATION,
            repeat_count=UPDATES_PER_RUN,
            infeed_queue=infeed,
            outfeed_queue=ipu.ipu_outfeed_queue.IPUOutfeedQueue(
                ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST
            ),
            optimizer_function=optimize,
        )


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes()), "u1", offset=header
        )

    try:
        return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8).astype(np.int32)
    except (OSError, EOFError, ValueError) as error:
        sys.exit(
            f"Cannot read Fashion-MNIST: {error}\nInstall dataset-fashion-mnist, or give --data."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipeline", action="store_true", help="use two stages")
    parser.add_argument("--runs", type=int, default=16, help="of the loop; default: %(default)s")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    args = parser.parse_args()
    tf.disable_eager_execution()
    data, test = read_split(args.data, "train"), read_split(args.data, "t10k")
    # As constants, they would make the graph large and slow to prepare.
    images, labels, unseen = (tf.placeholder(x.dtype, x.shape) for x in (*data, test[0]))
    order = tf.data.Dataset.range(len(data[1])).shuffle(len(data[1]), seed=0).repeat()
    dataset = order.batch(MICRO_BATCH, drop_remainder=True).map(
        lambda picked: (tf.gather(images, picked), tf.gather(labels, picked))
    )
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset)

    with ipu.scopes.ipu_scope("/device:IPU:0"):
        network = Network()
        loop = network.pipeline if args.pipeline else network.plain_loop
        train = ipu.ipu_compiler.compile(lambda: loop(infeed))
        [guesses] = ipu.ipu_compiler.compile(
            lambda x: tf.argmax(network.scores(network.first_stage(x, None)[0]), 1), [unseen]
        )
    gradients = network.gradients.dequeue()
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 2 if args.pipeline else 1
    config.configure_ipu_system()

    with tf.Session() as session:
        session.run(
            [tf.global_variables_initializer(), infeed.initializer],
            {images: data[0], labels: data[1]},
        )
        for run in range(args.runs):
            remaining = (1 + math.cos(math.pi * run / args.runs)) / 2
            session.run(train, {network.rate: LEARNING_RATE * remaining})
            if run < 0.75 * args.runs - 1:
                for layer, gradient in zip(network.layers, session.run(gradients)):
                    layer.prune_and_grow(
                        session, network.optimizer, gradient, MOST_PRUNED * remaining
                    )
        accuracy = (session.run(guesses, {unseen: test[0]}) == test[1]).mean()
    print(f"Test accuracy: {accuracy:.1%}; compilations: {tremula.inspect(train).compilations}")


if __name__ == "__main__":
    main()
