"""The container of an export: a zip file with a manifest.

docs/exports.md describes it, and src/export/archive.h is its twin.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tremula._engine as _engine
from tremula.errors import Error

FORMAT = "tremula-export"
# A file has the later version only if its sizes vary, so that earlier releases open the others.
FIXED_SIZES_VERSION, VARYING_SIZES_VERSION = 2, 3
_MANIFEST = "manifest.json"


class NewerFormat(Error):
    """The file comes from a later release."""


class Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.checksums: dict[str, str] = {}
        self.version = FIXED_SIZES_VERSION

    def add(self, name: str, data: bytes | memoryview) -> None:
        self._archive.writestr(name, data)
        self.checksums[name] = hashlib.sha256(data).hexdigest()

    def add_json(self, name: str, value: Any) -> None:
        self.add(name, json.dumps(value, indent=1).encode())


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] != FORMAT:
            raise ValueError("it has another format")
        if manifest["version"] > VARYING_SIZES_VERSION:
            raise NewerFormat(
                f"{archive.filename} has format version {manifest['version']}, but this release "
                f"reads up to {VARYING_SIZES_VERSION}. Upgrade Tremula."
            )
        self.version: int = manifest["version"]
        self._checksums: dict[str, str] = manifest["sha256"]
        for name, checksum in self._checksums.items():
            if hashlib.sha256(archive.read(name)).hexdigest() != checksum:
                raise ValueError(f"the checksum of {name} is wrong")

    def __contains__(self, name: str) -> bool:
        return name in self._checksums

    def read(self, name: str) -> bytes:
        if name not in self:
            raise ValueError(f"{name} has no checksum")
        return self._archive.read(name)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))


def _cannot_write(path: Path, cause: str) -> Error:
    return Error(f"Cannot write {path}: {cause}. Any earlier file there is unchanged.")


def _read_back(partial: Path, path: Path, check: Callable[[Reader], object] | None) -> None:
    try:
        _engine.Export.check(partial)
        if check:
            with zipfile.ZipFile(partial) as archive:
                check(Reader(archive))
    except (OSError, MemoryError):
        raise
    except Exception as error:  # unpickling runs the user's code
        cause = error.args[0] if isinstance(error, _engine.UserError) else repr(error)
        raise _cannot_write(path, f"It would not open again ({cause.rstrip('.')})") from error


@contextlib.contextmanager
def writing(
    path: Path,
    check: Callable[[Reader], object] | None = None,
    try_out: Callable[[Path], None] = lambda _: None,
) -> Iterator[Writer]:
    """The file appears whole or not at all, and until then an older one stays as it is.

    Before it appears, the engine reads it back, and so does `check`, which may raise. Then
    `try_out` gets it under its temporary name, and that one's errors pass as they are.
    """
    path = Path(os.path.realpath(path))  # a link stays a link
    partial = path.parent / f".tremula-partial-{secrets.token_hex(4)}"
    try:
        if path.exists() and not path.is_file():
            raise _cannot_write(path, "It is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            with zipfile.ZipFile(file, "w") as archive:
                yield (writer := Writer(archive))
                manifest = {"format": FORMAT, "version": writer.version, "sha256": writer.checksums}
                writer.add_json(_MANIFEST, manifest)
            file.flush()
            os.fsync(file.fileno())
        _read_back(partial, path, check)
        try_out(partial)
        partial.replace(path)
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """Checks the whole file first. The block should only read it: a failure counts as damage."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield Reader(archive)
    except (Error, MemoryError):
        raise
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # zipfile, json and pickle raise many kinds
        raise Error(
            f"{path} is damaged, or is not an export from Tremula ({error}). Export the model "
            "again; files from Graphcore's SDK hold IPU code, and cannot be read."
        ) from error
