"""Lets TensorFlow's variables stay in a store between runs.

Each eager operation and function call is watched for variables. It finds them up to date, and if it
may have written one, the stores fetch that again.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tremula.core.store import Role, Store
from tremula.tensorflow import private
from tremula.tensorflow.hlo.importer import as_plain_array

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VarIsInitializedOp"}
_RESOURCE = tf.resource.as_datatype_enum
_PLAIN = frozenset((bool, int, float, str, bytes, type(None)))
_numbers = itertools.count()


def _memory_of(tensor: tf.Tensor) -> np.ndarray:
    """A scalar's own view would be a copy, whose address says nothing."""
    return (
        private.numpy_view(tensor)
        if tensor.shape.rank
        else private.numpy_view(tf.reshape(tensor, [1]))[0, ...]
    )


def read(handle: Any) -> np.ndarray:
    """TensorFlow's own memory, which must not be written."""
    dtype = private.handle_data(handle).shape_and_type[0].dtype
    return _memory_of(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))


def assign(handle: Any, value: np.ndarray) -> np.ndarray:
    """Gives the memory that the variable now has."""
    tensor = tf.constant(value)
    tf.raw_ops.AssignVariableOp(resource=handle, value=tensor)
    return _memory_of(tensor)


class Copies:
    """Which copies of one variable are up to date."""

    def __init__(self) -> None:
        self.name = f"variable/{next(_numbers)}"
        # A variable that a dataset reads must stay with TensorFlow, whose threads are not watched.
        self.may_leave = True
        self._version = 0
        self._versions: weakref.WeakKeyDictionary[Store, int] = weakref.WeakKeyDictionary()
        self._ahead: Store | None = None  # of TensorFlow

    def describe(self, handle: Any) -> None:
        (described,) = private.handle_data(handle).shape_and_type
        self._shape = tf.TensorShape(described.shape)
        self._dtype = tf.as_dtype(described.dtype).as_numpy_dtype
        self.may_leave &= self._shape.is_fully_defined()

    def bring_to(self, store: Store, handle: Any) -> None:
        if self._ahead is not store and self._versions.get(store) != self._version:
            version = self._version
            store.write(self.name, as_plain_array(read(handle)), Role.model)
            self._versions[store] = version

    def written_in(self, store: Store) -> None:
        if self._ahead is not store:
            self._version += 1
            self._versions[store], self._ahead = self._version, store

    def bring_back(self, handle: Any) -> None:
        store = self._ahead
        if store is None:
            return
        with store.lock:
            if self._ahead is store:
                value = np.empty(self._shape, self._dtype)
                store.read_into(self.name, as_plain_array(value))
                private.assign_unwatched(handle, tf.constant(value))
                self._ahead = None

    def written_by_tensorflow(self) -> None:
        self._version += 1


# Each handle holds its entry, which so lasts as long as the resource can be reached.
_known: weakref.WeakValueDictionary[str, Copies] = weakref.WeakValueDictionary()


def _behind(handle: Any) -> Copies:
    """A variable has further handles once a function or an operation has returned its own."""
    copies: Copies | None = getattr(handle, "tremula_copies", None)
    if copies is None:
        copies = handle.tremula_copies = _known.setdefault(private.resource_name(handle), Copies())
    return copies


def copies_of(handle: Any) -> Copies:
    copies = _behind(handle)
    copies.describe(handle)
    return copies


def _handles_in(inputs: Iterable[Any], passed: list[Any], read: list[Any]) -> None:
    """The fast path also takes a `Variable` in place of its value, and reads that in C++."""
    for x in inputs:
        if type(x) is private.EagerTensor:
            if private.dtype_number(x) == _RESOURCE:
                passed.append(x)
        elif type(x) in (list, tuple):
            if not _PLAIN.issuperset(map(type, x)):
                _handles_in(x, passed, read)
        elif type(x) not in _PLAIN and (handle := private.eager_handle_of(x)) is not None:
            read.append(handle)


def _may_hold_a_dataset(results: Any) -> bool:
    return type(results) is list and any(
        x.dtype == tf.variant or (x.dtype == tf.resource and private.is_iterator(x))
        for x in results
    )


def _watched(operation: str | bytes, inputs: Iterable[Any], execute: Callable[[], Any]) -> Any:
    passed: list[Any] = []
    read: list[Any] = []
    _handles_in(inputs, passed, read)
    for handle in (*passed, *read):
        _behind(handle).bring_back(handle)
    if not passed or (name := tf.compat.as_str(operation)) in _READS:
        return execute()
    try:
        results = execute()
    finally:
        for handle in passed:
            _behind(handle).written_by_tensorflow()
    if "Dataset" in name or _may_hold_a_dataset(results):
        for handle in passed:
            _behind(handle).may_leave = False
    return results


private.wrap_eager_operations(_watched)
