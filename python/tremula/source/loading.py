"""Gives the training loops of a program's own files their sites, as those files are imported."""

import importlib.machinery
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from tremula.source.paths import PACKAGE_FOLDERS
from tremula.source.sites import with_loops_prepared


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType | None:
        code = super().get_code(fullname)
        return code and with_loops_prepared(code)


class _Finder:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
            file = Path(spec.origin)
            is_installed = not PACKAGE_FOLDERS.isdisjoint(file.parts)
            if not is_installed and any(map(file.is_relative_to, self._folders)):
                spec.loader = _Loader(name, spec.origin)
        return spec


def prepare_imports_from(folders: Sequence[Path]) -> None:
    place = sys.meta_path.index(importlib.machinery.PathFinder)
    sys.meta_path.insert(place, _Finder(folders))
