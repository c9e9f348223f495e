"""Compiles a program, with the settings that the environment gives."""

import os

import tremula._engine as _engine
from tremula import environment
from tremula.progress import CompileProgress

_MIN_CACHED_KERNELS = 48  # fewer compile in a few tenths of a second


def _cache(own: str | None) -> tuple[str, str, int]:
    build = os.stat(_engine.__file__)
    directory = str(own or environment.cache_directory())
    return directory, f"{build.st_size} {build.st_mtime_ns}", 0 if own else _MIN_CACHED_KERNELS


def compile_program(
    program: _engine.Program,
    state: _engine.State,
    recompute: bool,
    cache_directory: str | None,
    progress: CompileProgress,
) -> _engine.Executable:
    interpret = environment.is_set("TREMULA_INTERPRET")
    winograd = not environment.is_set("TREMULA_DIRECT_CONVOLUTIONS")
    cache = _cache(cache_directory)
    return _engine.Executable(program, state, interpret, winograd, recompute, cache, progress)
