"""Compiles a program, with the settings that the environment gives."""

import os
from typing import Any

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
    state: Any,
    recompute: bool,
    cache_directory: str | None,
    progress: CompileProgress,
    replicas: int,
    inputs_are_batches: bool,
) -> Any:
    """For the device that the state is on."""
    if not isinstance(state, _engine.State):
        from tremula.xla.executable import XlaExecutable

        progress("generate code")
        return XlaExecutable(program, state, replicas, inputs_are_batches)
    interpret = environment.is_set("TREMULA_INTERPRET")
    winograd = not environment.is_set("TREMULA_DIRECT_CONVOLUTIONS")
    cache = _cache(cache_directory)
    return _engine.Executable(program, state, interpret, winograd, recompute, cache, progress)
