"""Outfeed queues."""

import enum
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow import region, sessions, sources
from tremula.tensorflow.feeds import Outfeed
from tremula.tensorflow.markers import mark_effect

from ._queues import read_arguments


class IPUOutfeedMode(enum.Enum):
    ALL = "all"
    LAST = "get_last"


def _old_arguments(
    feed_name: str = "",
    outfeed_mode: Any = None,
    device_ordinal: int = 0,
    replication_factor: int | None = None,
    io_batch_size: int = 1,
) -> tuple[Any, int | None]:
    return outfeed_mode, replication_factor


def _new_arguments(
    outfeed_mode: Any = None,
    device_ordinal: int | None = None,
    buffer_depth: int = 3,
    optimise_latency: bool = False,
) -> tuple[Any, int | None]:
    return outfeed_mode, None


class IPUOutfeedQueue:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        mode, replication_factor = read_arguments(_old_arguments, _new_arguments, args, kwargs)
        if not isinstance(mode or IPUOutfeedMode.ALL, IPUOutfeedMode):
            raise ValueError(located(f"`outfeed_mode` must be an IPUOutfeedMode, not {mode!r}."))
        self._feed = Outfeed(mode == IPUOutfeedMode.LAST, replication_factor)
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # that enqueue to it

    @property
    def enqueued(self) -> bool:
        return self._feed.element_spec is not None

    def enqueue(self, tensors: Any) -> tf.Operation:
        return region.within_region(lambda: self._enqueue(tensors))

    def _enqueue(self, nest: Any) -> tf.Operation:
        graph = tf.compat.v1.get_default_graph()
        if graph in self._graphs:
            raise ValueError(
                located("An outfeed takes one `enqueue`. Put the tensors in one, or add a queue.")
            )
        self._graphs.add(graph)
        nest = tf.nest.map_structure(tf.convert_to_tensor, nest)
        tensors = tf.nest.flatten(nest)
        if not tensors or any(x.shape.num_elements() == 0 for x in tensors):
            raise ValueError(located("An outfeed cannot take an empty tensor or structure."))
        self._feed.element_spec = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape, x.dtype), nest
        )
        _, operation = mark_effect("outfeed", tensors, [], feed=self._feed.number)
        sources.note(operation, queue=self._feed)
        return operation

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """Empties the queue. The axes in front are the element, unless only the last is kept, and
        then the replica, if there are several."""
        feed = self._feed
        if not self.enqueued:
            raise ValueError(
                located("Nothing enqueues to this outfeed yet. Build the region first.")
            )
        specs = tf.nest.flatten(feed.element_spec)
        drain = feed.drain_when_idle if wait_for_completion else feed.drain
        tensors = sessions.call_back(drain, [], [spec.dtype for spec in specs], "dequeue")
        return tf.nest.pack_sequence_as(feed.element_spec, tensors)

    def __iter__(self) -> Iterator[Any]:
        """Eagerly, over what is in the queue now."""
        everything = self.dequeue()
        if self._feed.keeps_only_last:
            return iter([everything])
        rows = zip(*map(tf.unstack, tf.nest.flatten(everything)))
        return (tf.nest.pack_sequence_as(everything, row) for row in rows)

    @property
    def deleter(self) -> Any:
        return sessions.call_back(self._feed.clear, [], [], "clear_outfeed")
