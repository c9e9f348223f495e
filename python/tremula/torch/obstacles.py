"""Why a call cannot be compiled."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tremula._engine as _engine
from tremula.errors import Error, user_line
from tremula.torch import private

MOVE_IT_OUT = "Do that outside the function."


class Kind(enum.Enum):
    CODE = "a function that cannot be followed"
    OBJECT = "an object whose state cannot be guarded"
    EFFECT = "a change that a program cannot repeat"
    COLLECTIVE = "an exchange with other processes"
    RANDOMNESS = "random numbers from outside PyTorch's generators"
    DATA = "Python that depends on the values in a tensor"
    TENSOR = "a tensor that is not plain memory on the CPU"
    OPERATOR = "an operator that cannot be lowered"
    AUTOGRAD = "a backward pass that cannot be followed"
    ODD_DATA = "an exception or a NaN, which other data may not cause"
    CHANGE = "state that differs in each call"
    SIZE = "sizes that vary in a way that cannot be followed"
    GAIN = "a program that would save no time"
    LENGTH = "more work than the budget pays to record"
    PREDICTION = "a plain call that did not do what was recorded"
    SURROUNDINGS = "a mode, a profiler or a debugger around the call"
    BUG = "a fault of Tremula's"


class Obstacle(NamedTuple):
    kind: Kind
    cause: str
    way_out: str
    line: str  # the user's, or empty if it concerns the whole function

    @property
    def message(self) -> str:
        return f"{self.cause} {self.way_out}".strip()


class Refusal(Error):
    """Carries an obstacle out of Tremula's own work. `line` is the running one by default."""

    def __init__(
        self, kind: Kind, cause: str, way_out: str = MOVE_IT_OUT, line: str | None = None
    ) -> None:
        self.obstacle = Obstacle(kind, cause, way_out, user_line() if line is None else line)
        super().__init__(self.obstacle.message, self.obstacle.line)


def obstacle_of(error: Exception) -> Obstacle:
    if isinstance(error, Refusal):
        return error.obstacle
    if isinstance(error, Error):
        return Obstacle(Kind.OPERATOR, error.message, "", error.location)
    if isinstance(error, RecursionError):
        cause = "Its objects or its calls are nested too deeply."
        return Obstacle(Kind.OBJECT, cause, "Flatten them.", "")
    return Obstacle(Kind.BUG, f"Compiling it failed, which is a bug in Tremula: {error!r}.", "", "")


class Obstacles:
    """Keeps the first, so that the call that is being recorded can go on undisturbed."""

    def __init__(self) -> None:
        self.first: Obstacle | None = None
        self.on_first: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def catching(self, line: str | None = None) -> Iterator[None]:
        """Around Tremula's own work. Not even a bug in that may reach the user's call."""
        try:
            yield
        except Exception as error:
            obstacle = obstacle_of(error)
            self.keep(obstacle if line is None else obstacle._replace(line=line))

    def add(
        self, kind: Kind, cause: str, way_out: str = MOVE_IT_OUT, line: str | None = None
    ) -> None:
        if self.first is None:
            self.keep(Obstacle(kind, cause, way_out, user_line() if line is None else line))

    def keep(self, obstacle: Obstacle) -> None:
        if self.first is None:
            self.first = obstacle
            self.on_first()


class Pause(_engine.Pause):
    """While it is entered, what runs is Tremula's own work, and no part of the call."""

    is_aside = False  # not even operators belong to the call

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Events go on, since one of them ends it."""
        self.is_aside, self.depth = True, self.depth + 1
        try:
            yield
        finally:
            self.is_aside, self.depth = False, self.depth - 1

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        outer, self.depth = self.depth, 0
        try:
            yield
        finally:
            self.depth = outer


class OwnWork:
    """Around Tremula's work in the middle of a call. Not even a bug in that may reach the call."""

    def __init__(self, obstacles: Obstacles, pause: Pause) -> None:
        self._obstacles, self._pause = obstacles, pause
        self._unrecorded = private.unrecorded()

    def __enter__(self) -> None:
        self._pause.__enter__()
        self._unrecorded.__enter__()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        try:
            if isinstance(error, Exception):
                self._obstacles.keep(obstacle_of(error))
        finally:
            self._unrecorded.__exit__()
            self._pause.__exit__()
        return isinstance(error, Exception)
