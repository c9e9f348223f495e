"""TensorFlow 2's way to the device."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tremula.errors import is_users, located
from tremula.tensorflow import region, sessions
from tremula.tensorflow.feeds import InfeedSocket, can_feed

from . import keras, scopes
from .ipu_infeed_queue import IPUIterator


class _Scope(threading.local):
    strategy: "IPUStrategy | None" = None


_scope = _Scope()


def _is_in_scope() -> bool:
    return _scope.strategy is not None


@functools.cache
def _make_iterators_infeeds() -> None:
    stock = tf.data.Dataset.__iter__

    @functools.wraps(stock)
    def iterate(dataset: Any) -> Any:
        is_infeed = (
            _scope.strategy and _scope.strategy._has_iterators and is_users(sys._getframe(1))
        )
        return (
            IPUIterator(dataset)
            if is_infeed and tf.executing_eagerly() and can_feed(dataset)
            else stock(dataset)
        )

    tf.data.Dataset.__iter__ = iterate


class IPUStrategy:
    num_replicas_in_sync = 1  # replicas are the device's business

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        self._device, self._has_iterators = ipu_device, enable_dataset_iterators
        self._functions: dict[Any, Any] = {}
        self._sockets: dict[Any, IPUIterator] = {}
        self._latest_region: region.Region | None = None
        _make_iterators_infeeds()
        if enable_keras_extensions:
            keras._explain_on_models(_is_in_scope)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        before, _scope.strategy = _scope.strategy, self
        try:
            with scopes._on_device(self._device):
                yield
        finally:
            _scope.strategy = before

    def _compiled(self, fn: Callable[..., Any]) -> Any:
        def in_region(args: Any, kwargs: Any) -> Any:
            results = region.compile_region(lambda: fn(*args, **kwargs))
            self._latest_region = region.context.latest
            return tf.nest.map_structure(
                lambda x: None if isinstance(x, tf.Operation) else x, results
            )

        if fn not in self._functions:
            self._functions[fn] = tf.function(in_region, autograph=False)
        return self._functions[fn]

    def _plugged_in(self, position: int, argument: Any) -> Any:
        if isinstance(argument, (tf.data.Iterator, tf.data.Dataset)):
            raise TypeError(
                located(
                    "A region reads only infeeds. Pass `iter(dataset)`, made under the strategy's "
                    "scope, of a dataset of numbers with known shapes (drop_remainder=True)."
                )
            )
        if not isinstance(argument, IPUIterator):
            return argument
        infeed = argument._feed
        key = position, repr(infeed.element_spec), infeed.may_wait
        if key not in self._sockets:
            self._sockets[key] = IPUIterator(_feed=InfeedSocket(infeed))
        self._sockets[key]._feed.infeed = infeed
        return self._sockets[key]

    def run(
        self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        """Compiles `fn` for these arguments' shapes, if it has not yet, and runs it."""
        if not callable(fn):
            raise TypeError(located(f"`run` takes a tf.function, not a {type(fn).__name__}."))
        arguments = tuple(args), dict(kwargs or {})
        plugged = [self._plugged_in(*each) for each in enumerate(tf.nest.flatten(arguments))]
        with self.scope(), sessions.restoring_errors():
            return self._compiled(fn)(*tf.nest.pack_sequence_as(arguments, plugged))

    experimental_run_v2 = run


IPUStrategyV1 = IPUStrategy
