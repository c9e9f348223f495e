"""Graphcore's Keras extensions, which Tremula lacks."""

import functools
from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.log import logger

from ._absent import refusing

_WAY_OUT = (
    "It lacks the Keras extensions: call the model in a tf.function given to IPUStrategy.run."
)
_EXTENSIONS = (
    *("set_gradient_accumulation_options", "set_pipelining_options", "set_asynchronous_callbacks"),
    *("get_pipeline_stage_assignment", "set_pipeline_stage_assignment"),
    *("set_infeed_queue_options", "set_outfeed_queue_options"),
)

__getattr__ = refusing("keras", _WAY_OUT)


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise NotImplementedError(located(f"Tremula has no Model.{name}. {_WAY_OUT}"))


def _announcing(method: Any, is_in_scope: Any) -> Any:
    @functools.wraps(method)
    def announce(*args: Any, **kwargs: Any) -> Any:
        if is_in_scope():
            cause = f"Model.{method.__name__} runs on stock TensorFlow, not on Tremula. {_WAY_OUT}"
            logger.warning(located(cause))
        return method(*args, **kwargs)

    return announce


@functools.cache
def _explain_on_models(is_in_scope: Any) -> None:
    model = tf.keras.Model
    for name in _EXTENSIONS:
        setattr(model, name, functools.partial(_refuse, name))
    for name in "fit", "evaluate", "predict":
        setattr(model, name, _announcing(getattr(model, name), is_in_scope))
