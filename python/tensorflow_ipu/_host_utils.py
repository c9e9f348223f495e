"""`ipu_sparse_ops.host_utils`, which Graphcore's examples build against Poplar."""

from typing import Any

import numpy as np

from tremula.tensorflow import sparse


def _capacity(spec: Any) -> int:
    """An IPU's buckets had room to spare, and small programs lean on it."""
    return int(spec.max_non_zero_blocks + min(spec.max_non_zero_blocks, 16))


def initialize_device_manager() -> None:
    """There is none."""


def get_sparse_tensor_sizes(num_ipus: int, ipu_version: int, spec: Any, *_: Any) -> Any:
    """Of the metainfo and the values, and into how many parts the dense gradient is cut."""
    return 4 * _capacity(spec), _capacity(spec) * spec.block_size**2, (1, 1, 1)


def representation_from_triplets(
    num_ipus: int,
    ipu_version: int,
    spec: Any,
    dtype: str,
    rows: Any,
    columns: Any,
    values: Any,
    *_: Any,
) -> tuple[np.ndarray, np.ndarray]:
    pattern, values = sparse.encode(rows, columns, values, _capacity(spec))
    return pattern.view(np.uint16), values.astype(np.float32)


def triplets_from_representation(
    num_ipus: int, ipu_version: int, spec: Any, dtype: str, metainfo: Any, values: Any, *_: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pattern = np.asarray(metainfo, np.uint16).view(np.float16)
    return sparse.decode(pattern, np.asarray(values, np.float32))
