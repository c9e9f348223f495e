"""Loads the files of `tensorflow_ipu` under the names that Graphcore's programs import."""

import importlib.util
from importlib.machinery import ModuleSpec
from pathlib import Path

_PLUGIN = "tensorflow.compiler.plugin"
_FILES = {
    "tensorflow.python.ipu": "__init__.py",
    f"{_PLUGIN}.poplar.ops.gen_ipu_ops": "_gen_ipu_ops.py",
    "ipu_sparse_ops.host_utils": "_host_utils.py",
}


def find_spec(name: str) -> ModuleSpec | None:
    if name in (_PLUGIN, f"{_PLUGIN}.poplar", f"{_PLUGIN}.poplar.ops"):
        return ModuleSpec(name, None, is_package=True)
    package = importlib.util.find_spec("tensorflow_ipu")
    if name not in _FILES or not package or not package.origin:
        return None
    return importlib.util.spec_from_file_location(
        name, Path(package.origin).with_name(_FILES[name])
    )
