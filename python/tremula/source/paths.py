"""Names a source file as briefly as its reader would."""

import contextlib
import sys
from pathlib import Path

PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def shortened(file: str) -> str:
    """From its package's name if it is installed, or else from the working directory."""
    path = Path(file)
    folders = [x for x in path.parents if x.name in PACKAGE_FOLDERS]
    with contextlib.suppress(FileNotFoundError):  # the program may have removed it
        folders.append(Path.cwd())
    folders += [x for x in path.parents if str(x) in sys.path]
    return next((str(path.relative_to(x)) for x in folders if x in path.parents), file)
