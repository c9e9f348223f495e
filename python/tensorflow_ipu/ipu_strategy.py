"""TensorFlow 2's way to the device."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tremula.errors import is_users, located
from tremula.tensorflow import private, region, sessions
from tremula.tensorflow.feeds import InfeedSocket, can_feed

from . import _distribution, keras, scopes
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


class IPUStrategy(tf.distribute.Strategy):  # type: ignore[misc]
    """`num_replicas_in_sync` is 1, as on an IPU, though sums span all of the device's replicas."""

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        super().__init__(_distribution.Extended(self))
        _distribution.let_the_default_strategy_follow()
        self._device, self._has_iterators = ipu_device, enable_dataset_iterators
        self._functions: dict[Any, Any] = {}
        self._sockets: dict[Any, IPUIterator] = {}
        self._latest_region: region.Region | None = None
        _make_iterators_infeeds()
        if enable_keras_extensions:
            keras._explain_on_models(_is_in_scope)

    @property
    def extended(self) -> Any:
        return _distribution.current_extended(self._extended)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        before, _scope.strategy = _scope.strategy, self
        is_in_run = tf.distribute.has_strategy() and tf.distribute.get_replica_context()
        try:
            with (
                scopes._on_device(self._device),
                contextlib.nullcontext() if is_in_run else private.in_strategy(self),
            ):
                yield
        finally:
            _scope.strategy = before

    def _as_a_replica(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with private.in_strategy(self):
            return self._extended.call_for_each_replica(fn, args, kwargs)

    def _compiled(self, fn: Callable[..., Any]) -> Any:
        def in_region(args: Any, kwargs: Any) -> Any:
            results = region.compile_region(lambda: self._as_a_replica(fn, args, kwargs))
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
        if sys._getframe(1).f_globals["__name__"].startswith(("keras.", "tf_keras.")):
            return self._as_a_replica(fn, args, kwargs)  # `Model.fit` stays on TensorFlow
        arguments = tuple(args), dict(kwargs or {})
        plugged = [self._plugged_in(*each) for each in enumerate(tf.nest.flatten(arguments))]
        with self.scope(), sessions.restoring_errors():
            return self._compiled(fn)(*tf.nest.pack_sequence_as(arguments, plugged))

    experimental_run_v2 = run


IPUStrategyV1 = IPUStrategy
