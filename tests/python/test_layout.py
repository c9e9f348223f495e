"""Imports point one way, as the table in docs/architecture.md says."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

# From the bottom up. A layer may use those on earlier lines, but none on its own.
ENGINE = """
ir target
step passes plan stablehlo
lower codegen runtime
compiler
bindings
"""
PYTHON = """
tremula_hooks popart
tremula
tremula.report tremula.xla
tremula.torch tremula.tensorflow
tremula.torch.capture tensorflow_ipu
tremula.torch.run
poptorch
popdist
lightning_graphcore tremula.command
"""


def upward(layers, uses):
    heights = {name: n for n, line in enumerate(layers.splitlines()) for name in line.split()}

    def layer_of(name):
        return max((x for x in heights if f"{name}.".startswith(f"{x}.")), key=len, default=None)

    pairs = {(layer_of(user), layer_of(used)) for user, used in uses}
    assert len(pairs) > len(heights)
    return {(a, b) for a, b in pairs if b and a != b and heights[a] <= heights[b]}


def test_the_engine():
    uses = [
        (file.parent.name, used)
        for file in ROOT.glob("src/*/*")
        for used in re.findall(r'#include "(\w+)/', file.read_text())
    ]
    assert upward(ENGINE, uses) == set()


def test_the_python_packages():
    """An import inside a function loads a layer on demand, and does not count."""
    uses = []
    for file in ROOT.glob("python/**/*.py"):
        user = ".".join(file.relative_to(ROOT / "python").with_suffix("").parts)
        for node in ast.parse(file.read_text()).body if file.stem != "__main__" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                uses += [(user, package + alias.name) for alias in node.names]
    assert upward(PYTHON, uses) == set()
