"""Shows the compiler's decisions in files, and takes schedules from one."""

import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_programs = itertools.count()


def writer() -> Callable[[str, str, str], None] | None:
    """Gives each program a folder in TREMULA_DUMP, with a file for each stage."""
    if not (root := os.environ.get("TREMULA_DUMP")):
        return None
    Path(root).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"program{next(_programs)}-", dir=root))
    stages = itertools.count()

    def write(stage: str, text: str, remarks: str) -> None:
        name = f"{next(stages):02}-{stage}"
        (folder / f"{name}.txt").write_text(text, "utf-8")
        if remarks:
            (folder / f"{name}.remarks").write_text(remarks, "utf-8")

    return write


def forced_schedules() -> str:
    path = os.environ.get("TREMULA_SCHEDULES")
    return Path(path).read_text("utf-8-sig") if path else ""
