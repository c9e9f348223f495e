"""The error that users see, and the line of their program that it points at."""

import sys
from types import FrameType

from tremula.environment import is_set

_PACKAGES = {
    *("tremula", "poptorch", "popdist", "torch", "numpy", "contextlib"),
    *("lightning", "pytorch_lightning", "lightning_graphcore", "tremula_hooks"),
    *("tensorflow", "keras", "tf_keras", "ipu_sparse_ops"),
}
_STANDARD = sys.stdlib_module_names - {"__main__"}
_IPU_NAMES = "tensorflow.python.ipu"  # which lies outside TensorFlow's folder


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in _PACKAGES and package not in _STANDARD


def is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__", ""))


def library_folders() -> tuple[str, ...]:
    """Tells the same of a file's name, by its start."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (*_PACKAGES, _IPU_NAMES))
    return tuple(file.removesuffix("__init__.py") for file in files if file)


def user_line() -> str:
    """`file:line` of the innermost caller outside Tremula and the frameworks."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame):
        frame = frame.f_back
    return line_of(frame)


def line_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def located(message: str, line: str | None = None) -> str:
    line = user_line() if line is None else line
    return f"{message} (at {line})" if line else message


def strict() -> bool:
    """Whether to refuse what an IPU refused, though Tremula could run it."""
    return is_set("TREMULA_STRICT")


class Error(RuntimeError):
    """A program that cannot be compiled or run as it is."""

    def __init__(self, message: str, location: str | None = None) -> None:
        self.message = message
        self.location = user_line() if location is None else location
        self.type = "poptorch_py_error"
        super().__init__(located(message, self.location))

    def __reduce__(self) -> tuple[object, ...]:
        return self.__class__, (self.message, self.location)
