"""Scopes that say where and how operations run."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tremula.errors import located
from tremula.tensorflow import region, sources
from tremula.tensorflow.private import eager

_IPU = re.compile(r"(?:^|/|:)IPU(?::(\d+))?$", re.IGNORECASE)


@contextlib.contextmanager
def _on_device(name: str) -> Iterator[None]:
    found = _IPU.search(name)
    if not found:
        raise ValueError(located(f"'{name}' is not an IPU. Write it as '/device:IPU:0'."))
    before, region.context.device = region.context.device, int(found[1] or 0)
    try:
        yield
    finally:
        region.context.device = before


@contextlib.contextmanager
def ipu_scope(device: str) -> Iterator[None]:
    """Regions that are compiled in it run on that device, and its variables suit them."""
    scope = tf.compat.v1.get_variable_scope()
    before = scope.use_resource
    scope.set_use_resource(True)
    try:
        with _on_device(device):
            yield
    finally:
        scope.set_use_resource(before)


def ipu_shard(index: int) -> contextlib.AbstractContextManager[None]:
    """The highest index decides how many IPUs one replica takes."""
    return sources.noting(shard=index)


def stochastic_rounding(override: bool) -> contextlib.AbstractContextManager[None]:
    return sources.noting(stochastic_rounding=bool(override))


def partials_type(override_type: Any) -> contextlib.AbstractContextManager[None]:
    """Partial sums are always float32."""
    return contextlib.nullcontext()


def _accept_ipu_names(owner: type) -> None:
    """Stock TensorFlow cannot place anything on an IPU, so `tf.device` only notes the name."""
    device = owner.device  # type: ignore[attr-defined]

    @functools.wraps(device)
    def device_or_ipu(self: Any, name: Any) -> Any:
        is_ipu = isinstance(name, str) and _IPU.search(name)
        return ipu_scope(name) if is_ipu else device(self, name)

    owner.device = device_or_ipu  # type: ignore[attr-defined]


_accept_ipu_names(tf.Graph)
_accept_ipu_names(eager.Context)
