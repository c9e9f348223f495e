"""`tensorflow.compiler.plugin.poplar.ops.gen_ipu_ops`."""

import numpy as np
import tensorflow as tf

from tremula.tensorflow import sessions, system


def ipu_event_trace(name: str = "ipu_event_trace") -> tf.Tensor:
    """A table of kernel times for each run since the last trace, if profiling is on."""

    def take() -> np.ndarray:
        reports, system.reports[:] = list(system.reports), []
        return np.array([report.encode() for report in reports], object)

    return sessions.call_back(take, [], [tf.string], name)[0]
