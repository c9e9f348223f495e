"""`tremula run --compile`. PyTorch loads when the program asks for it, and not before."""

import contextlib
import importlib.machinery
import os
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

import tremula

_MOST_PARTS_SHOWN = 5


@contextlib.contextmanager
def everything(folders: Sequence[Path]) -> Iterator[None]:
    """The program's own files lie in the `folders`. At the end it says what was compiled."""
    from tremula.source.loading import prepare_imports_from

    prepare_imports_from(folders)
    process = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == process and os.environ.get("RANK", "0") == "0":
            found = tremula.explain(tremula.autocompile()) if "torch" in sys.modules else None
            nothing = "Compiled nothing: the program did not import PyTorch."
            print(found.summary(_MOST_PARTS_SHOWN) if found else nothing, file=sys.stderr)


def run_script(path: str) -> None:
    """As `runpy.run_path` does, but with its training loops prepared."""
    from tremula.source.sites import with_loops_prepared

    loader = importlib.machinery.SourceFileLoader("__main__", os.path.abspath(path))
    code = with_loops_prepared(loader.source_to_code(loader.get_data(loader.path), loader.path))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = loader.path
    exec(code, vars(module))
