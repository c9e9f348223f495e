"""Runs a check a second time, when all its programs must come from the disk cache."""

import gc
from pathlib import Path

from tremula import environment


def entries(kind=""):
    """The cache's files, each with its inode, which changes when it is written again."""
    files = Path(environment.cache_directory()).glob(f"llvmcache-*{kind}")
    return {(file.name, file.stat().st_ino) for file in files}


def from_a_warm_cache(check, seed):
    gc.disable()  # an entry holds the kernels that were not loaded, and a collection unloads some
    try:
        check(seed)
        before = entries()
        result = check(seed)
    finally:
        gc.enable()
    assert entries() - before == set(), "the second run compiled something"
    return result
