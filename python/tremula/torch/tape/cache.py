"""Keeps what a replay made of a tape on disk, so that a second run needs no replay.

An entry has the IR, and JSON for the rest. The engine keeps the IR's plan and machine code itself.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import tremula
import tremula._engine as _engine
from tremula.log import logger
from tremula.torch import private
from tremula.torch.tape import twister
from tremula.torch.tape.digest import Digest
from tremula.torch.tape.entries import Region
from tremula.torch.tape.stored_host import StoredHost, UnstorableError

# What other operators mean is up to code that may change unseen, as a fake implementation may.
_OWN_OPERATORS = "aten.", "prims."

Fingerprint = tuple[bytes, tuple[str, ...]]


class Lowered(NamedTuple):
    """All that is kept of a replay."""

    ir: _engine.Program
    inputs: list[Region]
    variables: list[Region]
    written: set[Region]
    host_functions: list[Any]
    fingerprint: Fingerprint | None = None  # if the cache had to encode the IR anyway


def fingerprint_of(encoded: bytes, lines: Sequence[str]) -> Fingerprint:
    """It is equal for equal IR. The arguments are what `encode_program` gives."""
    return hashlib.sha256(encoded).digest(), tuple(lines)


def _source_files(folder: str = os.path.dirname(tremula.__file__)) -> list[tuple[str, int, int]]:
    """Their sizes and times, since an editable install changes without a new version."""
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():
            files.append((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns))
        elif entry.name != "__pycache__" and entry.is_dir():
            files += _source_files(entry.path)
    return files


_LOADED_SOURCES = _source_files()


def _surroundings(digest: Digest) -> tuple[Any, ...]:
    """All that a replay reads beside the tape. The engine adds its build and the processor."""
    return (
        (tremula.__version__, torch.__version__, torch.version.git_version, np.__version__),
        _LOADED_SOURCES,
        sorted(item for item in os.environ.items() if item[0].startswith("TREMULA_")),
        private.ambient_settings(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cpu.get_cpu_capability(),  # PyTorch computes some constants
        sys.float_info.min / 2 == 0,  # as under `torch.set_flush_denormal`
        len(private.decomposition_table),
        bool(digest.draws) and twister.agrees_with_pytorch(),
    )


def _depends_on_other_code(digest: Digest) -> bool:
    if not all(name.startswith(_OWN_OPERATORS) for name in digest.operators):
        return True
    # A decomposition may reach any operator of PyTorch's, so each counts.
    return any(
        str(op).startswith(_OWN_OPERATORS)
        for op, function in private.decomposition_table.items()
        if not (getattr(function, "__module__", None) or "").startswith("torch.")
    )


def lowered(
    digest: Digest,
    generators: Sequence[torch.Generator],
    replay: Callable[..., Lowered],
    request: tuple[Any, ...],
) -> Lowered:
    """`replay(tape, generators, *request)`, or what that gave in an earlier run."""
    if _depends_on_other_code(digest):
        return replay(digest.tape, generators, *request)
    key = digest.key(replay.__module__, request, ascii(_surroundings(digest)))
    entry = _engine.CacheEntry("tape", key)
    host = StoredHost(digest, generators)
    if parts := entry.load():
        return _decode(digest, host, *parts)
    result = replay(digest.tape, generators, *request)
    ir, lines = _engine.encode_program(result.ir)
    result = result._replace(fingerprint=fingerprint_of(ir, lines))
    try:
        parts = [ir, _encode_rest(host, result, lines)]
    except UnstorableError as error:
        logger.debug(f"A program is not cached, because of {error}.")
        return result
    if _source_files() == _LOADED_SOURCES:  # or the replay may have imported newer code
        entry.store(parts)
    return result


def _encode_rest(host: StoredHost, result: Lowered, lines: list[str]) -> bytes:
    rest = {
        "lines": [host.number_of_line(line) for line in lines],
        "inputs": [region.buffer.number for region in result.inputs],
        "variables": [region.buffer.number for region in result.variables],
        "written": sorted(region.buffer.number for region in result.written),
        "host": host.describe(result.host_functions),
    }
    return json.dumps(rest).encode()


def _decode(digest: Digest, host: StoredHost, ir: bytes, text: bytes) -> Lowered:
    rest, regions = json.loads(text), digest.tape.regions
    lines = [digest.lines[number] for number in rest["lines"]]
    return Lowered(
        _engine.decode_program(ir, lines),
        [regions[number] for number in rest["inputs"]],
        [regions[number] for number in rest["variables"]],
        {regions[number] for number in rest["written"]},
        host.restore(rest["host"]),
        fingerprint_of(ir, lines),
    )
