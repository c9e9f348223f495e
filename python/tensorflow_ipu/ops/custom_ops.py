"""The custom ops of Graphcore's sparse examples, known by their libraries' names."""

import json
import os
from typing import Any

import tensorflow as tf

from tremula.errors import located

from . import _block_attention, _dynamic_sparsity

_OPS = {
    ("libsparse_matmul.so", "Build"): _dynamic_sparsity.matmul,
    ("libsparse_embedding.so", "Build"): _dynamic_sparsity.embedding,
    ("libstatic_block_sparse.so", "BuildDDS"): _block_attention.sampled_product,
    ("libstatic_block_sparse.so", "BuildDSD"): _block_attention.product,
    ("libstatic_block_sparse.so", "BuildSoftmax"): _block_attention.softmax,
    ("libstatic_block_sparse.so", "BuildSoftmaxInPlace"): _block_attention.softmax,
}


def precompiled_user_op(
    inputs: list[Any],
    library_path: str,
    gp_path: str = "",
    outs: Any = None,
    name: str = "UserOp",
    op_name: str = "Build",
    separate_gradients: bool = False,
    inputs_with_gradients: Any = None,
    attributes: str | None = None,
    gradient_attributes: str | None = None,
) -> list[tf.Tensor]:
    build: Any = _OPS.get((os.path.basename(library_path), op_name))
    if build is None:
        raise NotImplementedError(
            located(
                f"'{op_name}' of {library_path} is Poplar code, which Tremula cannot run. Write "
                "it with TensorFlow's own operations."
            )
        )
    with tf.name_scope(name):
        return [build(json.loads(attributes or "{}"), *inputs)]
