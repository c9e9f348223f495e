"""Imports point one way, as the table in docs/architecture.md says."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

# From the bottom up. A layer may use those on earlier lines, but none on its own.
ENGINE = """
ir target
kernel routines
schedule
step passes plan stablehlo
lower codegen runtime
compiler
export
bindings capi tools
"""
PYTHON = """
tremula_hooks popart popxl
tremula
tremula.core tremula.source
tremula.report tremula.xla
tremula.torch tremula.tensorflow
tremula.torch.capture tensorflow_ipu
tremula.torch.state tremula.torch.tape
tremula.torch.reads
tremula.torch.effects
tremula.torch.compile
poptorch
popdist poptorch_geometric ipu_tensorflow_addons libpvti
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


def test_no_import_circles():
    """Imports inside functions and for type checkers count too."""
    modules = {
        ".".join(file.relative_to(ROOT / "python").with_suffix("").parts): file
        for package in ("tremula", "poptorch")
        for file in ROOT.glob(f"python/{package}/**/*.py")
        if file.stem != "__init__"
    }
    uses = {name: set() for name in modules}
    for name, file in modules.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                named = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                uses[name] |= named & modules.keys()
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(modules)


def test_private_names_of_the_frameworks_stay_in_one_file():
    private = (
        r"(?<![\w.])torch(?!\.ops)(\.\w+)*\._[A-Za-z]|from tensorflow\.(compiler|python\.(?!ipu))"
    )
    users = {
        str(file.relative_to(ROOT / "python"))
        for file in ROOT.glob("python/**/*.py")
        if re.search(private, file.read_text())
    }
    assert users == {"tremula/torch/private.py", "tremula/tensorflow/private.py"}
