"""Graphcore's names for TensorFlow. Import this as `tensorflow.python.ipu`."""

import sys

from . import (  # noqa: F401
    autoshard,
    config,
    gradient_accumulation,
    horovod,
    ipu_compiler,
    ipu_infeed_queue,
    ipu_outfeed_queue,
    ipu_strategy,
    keras,
    loops,
    ops,
    optimizers,
    scopes,
    utils,
)
from .ops.functional_ops import outlined_function

function = outlined_function


def _alias(package: object, names: list[str]) -> None:
    for name in names:
        globals()[name] = sys.modules[f"{__name__}.{name}"] = getattr(package, name)


_alias(ops, ops.__all__)
_alias(optimizers, [name for name in vars(optimizers) if name.endswith("_optimizer")])
