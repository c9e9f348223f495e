"""The environment variables that the Python side reads. Each is read when it is needed."""

import os
from pathlib import Path


def is_set(name: str) -> bool:
    return os.environ.get(name, "") not in ("", "0")


def exact_placement() -> bool:
    placement = os.environ.get("TREMULA_PLACEMENT") or "auto"
    if placement not in ("auto", "exact"):
        raise ValueError(f"TREMULA_PLACEMENT is '{placement}'. Set it to 'exact' or 'auto'.")
    return placement == "exact"


def cache_directory() -> str:
    return os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tremula"
    )


def streaming_directory() -> str:
    """Not the temporary folder, which is often in memory."""
    if chosen := os.environ.get("TREMULA_STREAMING_DIR"):
        return chosen
    Path(cache_directory()).mkdir(parents=True, exist_ok=True)
    return cache_directory()
