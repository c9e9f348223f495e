"""Follows calls that only tell the user something: prints, logs and progress bars.

The recorded call makes each where it stands, unobserved. A later call makes them after its program,
in the same order. That is the same, since their code cannot reach what the function uses.
"""

import contextlib
import functools
import inspect
import io
import logging
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from tremula._engine import Check
from tremula.errors import line_of
from tremula.torch import private
from tremula.torch.effects.numpy_calls import NumpyCalls
from tremula.torch.effects.shown_tensors import step_to_show
from tremula.torch.effects.steps import Step, Unfollowed, bind, leaves_of
from tremula.torch.effects.texts import Texts
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import disguises, flow
from tremula.torch.reads.holders import slot_value
from tremula.torch.reads.isolation import TRAINED, isolated_objects, may_raise
from tremula.torch.reads.sources import Variable
from tremula.torch.reads.tracker import Tracker
from tremula.torch.tape.recorder import Recorder

Function = Callable[..., Any]

_LEVELS = "debug", "info", "warning", "error", "critical", "log"
_LOG_FUNCTIONS = {
    id(function.__code__): function
    for function in (vars(owner)[name] for owner in (logging, logging.Logger) for name in _LEVELS)
}
_RAISED = Kind.ODD_DATA, "A print or a log raised an exception, and the function went on."
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Audience(NamedTuple):
    """Those who get a report."""

    find: Callable[[], tuple[Any, ...]]
    found: tuple[Any, ...]  # just after the report
    line: str


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger:
        yield logger
        logger = logger.parent if logger.propagate else None


def _listeners(logger: logging.Logger) -> tuple[Any, ...]:
    return type(logger), *logger.filters, *(x for link in _chain(logger) for x in link.handlers)


def _listeners_and_levels(logger: logging.Logger) -> tuple[Any, ...]:
    return *_listeners(logger), logger.disabled, logger.manager.disable, logger.getEffectiveLevel()


def _own_values(owner: Any) -> list[Any]:
    items = slot_value(owner, "__dict__")
    return list(items.values()) if type(items) is dict else []


def _has_a_stream(owner: Any) -> bool:
    """Or a wrapper of one."""
    values = _own_values(owner)
    wrapped = (x for value in values if not callable(value) for x in _own_values(value))
    return any(issubclass(type(x), io.IOBase) for x in (*values, *wrapped))


def _holds_a_model(display: Any) -> bool:
    return any(issubclass(type(value), TRAINED) for value in _own_values(display))


def _surroundings() -> tuple[Any, ...]:
    return sys.stdout, sys.stderr, np.get_printoptions(), private.print_options()


def _arguments(frame: types.FrameType) -> tuple[list[Any], dict[str, Any]]:
    """Of one that has just started."""
    names, extra, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = [*(values[name] for name in names[:count]), *(values[extra] if extra else ())]
    return args, {name: values[name] for name in names[count:]} | values.get(keywords or "", {})


def _from_line_of(frame: types.FrameType, function: Function) -> Function:
    """Logs and tracebacks name the line of the plain call."""
    caller = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731
    code = frame.f_code
    caller.__code__ = caller.__code__.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno
    )
    return functools.partial(caller, function)


class Reports:
    def __init__(
        self, tracker: Tracker, recorder: Recorder, calls: NumpyCalls, texts: Texts
    ) -> None:
        self._snapshot, self._classes = tracker.snapshot, tracker.classes
        self._recorder, self._calls, self._texts = recorder, calls, texts
        self.steps: list[Step] = []
        self._audiences: dict[Any, list[_Audience]] = {}  # by a logger, or None for `print`
        self._settings: list[tuple[Any, str]] = []  # of each report, with its line
        self._displays: dict[int, tuple[Any, str]] = {}  # by id, with the line of the first use
        self.is_recording_here: Callable[[], bool] = lambda: False

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._recorder.pause.depth or not self.is_recording_here():
            return print(*args, **kwargs)
        caller = sys._getframe(1)
        with self._snapshot.noting():
            self._add_print(caller, args, kwargs)
        if self._recorder.obstacles.first:
            return print(*args, **kwargs)
        try:
            with self._unobserved():
                print(*args, **kwargs)
        except Exception:
            self._recorder.obstacles.add(*_RAISED)
            raise

    def _add_print(self, caller: types.FrameType, args: Any, kwargs: dict[str, Any]) -> None:
        try:
            self._add(print, caller, args, kwargs)
        except Unfollowed:
            cause = "It calls print() with more than texts, numbers, arrays and its own tensors."
            raise Refusal(Kind.CODE, cause, "Print the object's values.") from None
        if kwargs.get("file") is None:
            self._add_audience(None, lambda: (sys.stdout,), lambda: type(sys.stdout), caller)

    def around(self, frame: types.FrameType) -> AbstractContextManager[None] | None:
        """What a frame that has just started must run inside, if it is a report."""
        caller, code = frame.f_back, frame.f_code
        if caller is None or not self._calls.can_follow():
            return None
        with contextlib.suppress(Unfollowed):
            if function := _LOG_FUNCTIONS.get(id(code)):
                return self._reporting(frame, self._add_log(function, caller, *_arguments(frame)))
            is_method = code.co_argcount and not code.co_flags & _RESUMABLE
            if is_method and flow.drops_result_of(caller, code.co_name):
                return self._reporting(frame, self._add_display(code, caller, *_arguments(frame)))
        return None

    def _add(self, function: Function, caller: types.FrameType, args: Any, kwargs: Any) -> None:
        if not self._calls.can_follow():
            raise Unfollowed

        def operand_of(value: Any) -> Any:
            # A display's own code might keep a tensor, write to it or differentiate it.
            is_shown = function is print or id(function.__code__) in _LOG_FUNCTIONS
            if is_shown and issubclass(type(value), torch.Tensor):
                return step_to_show(value, self._snapshot, self._recorder)
            is_stream = issubclass(type(value), io.IOBase)
            return value if is_stream else texts.get(id(value)) or self._calls.operand_of(value)

        texts: dict[int, Step] = {}
        bind(function, args, kwargs, operand_of)  # it may raise, and must do so first
        texts = self._texts.steps_for(caller, list(leaves_of((args, kwargs))))
        while caller.f_back and caller.f_globals is vars(logging):
            caller = caller.f_back
        run, operands = bind(_from_line_of(caller, function), args, kwargs, operand_of)
        for operand in operands:
            self._calls.state.note_read(operand, is_late=True)
        self.steps.append(Step(None, None, run, operands))
        self._settings.append((_surroundings(), line_of(caller)))

    def _old(self, value: Any) -> Step:
        if (node := self._snapshot.nodes.node_of(value)) is None:
            raise Unfollowed
        return Step(value, node)

    def _add_log(
        self, function: Function, caller: types.FrameType, args: list[Any], kwargs: dict[str, Any]
    ) -> Callable[[], None]:
        """Gives what is to be done once it has been logged."""
        if kwargs.keys() - {"extra"}:  # the others look at the stack
            raise Unfollowed
        logger = logging.root
        if function is not vars(logging)[function.__name__]:
            logger, args[0], nodes = args[0], self._old(args[0]), self._snapshot.nodes
            nodes.expect(nodes.call(nodes[logger], id), Check.Equal, id(logger))
        self._add(function, caller, args, kwargs)
        find, guarded = (functools.partial(x, logger) for x in (_listeners_and_levels, _listeners))
        return lambda: self._add_audience(logger, find, guarded, caller)

    def _add_display(
        self, code: types.CodeType, caller: types.FrameType, args: list[Any], kwargs: dict[str, Any]
    ) -> Callable[[], None]:
        """A display has a stream, and the function only calls its methods and drops the results."""
        display = args[0]
        function = self._classes.member(type(display), code.co_name)
        if getattr(function, "__code__", None) is not code:
            raise Unfollowed
        step = self._old(display)
        if id(display) not in self._displays and not (
            _has_a_stream(display) and self._is_only_called(display)
        ):
            raise Unfollowed
        self._add(function, caller, [step, *args[1:]], kwargs)
        if id(display) not in self._displays:
            self._displays[id(display)], nodes = (display, line_of(caller)), self._snapshot.nodes
            nodes.expect(nodes.call(nodes[display], _holds_a_model), Check.Is, False)
        return functools.partial(self._overlook_changes, display)

    def _is_only_called(self, display: Any) -> bool:
        namespace = self._snapshot.attributes(display)
        if namespace is None or namespace.is_whole or namespace.stored:
            return False
        if not namespace.read.isdisjoint((*namespace.before, *namespace.items)):
            return False
        roots = type(display), *_own_values(display)
        objects = isolated_objects(self._snapshot, roots, namespace.items)
        return objects is not None and not may_raise(objects, namespace.read)

    def _overlook_changes(self, display: Any) -> None:
        if namespace := self._snapshot.attributes(display):
            namespace.before = dict(namespace.items)

    def _add_audience(
        self, key: Any, find: Callable[[], Any], guarded: Callable[[], Any], caller: types.FrameType
    ) -> None:
        if key not in self._audiences:
            nodes, source = self._snapshot.nodes, Variable("the receivers of its prints or logs")
            nodes.expect(nodes.apply(guarded, [], source), Check.Equal, guarded())
        self._audiences.setdefault(key, []).append(_Audience(find, find(), line_of(caller)))

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        with self._recorder.pause.aside(), disguises.lifted():
            yield

    @contextlib.contextmanager
    def _reporting(self, frame: types.FrameType, afterwards: Callable[[], None]) -> Iterator[None]:
        with self._unobserved():
            yield
        with self._snapshot.noting():
            if not flow.has_returned(frame):
                raise Refusal(*_RAISED)
            afterwards()

    def finish(self) -> None:
        for settings, line in self._settings:
            if settings != _surroundings():
                raise Refusal(Kind.EFFECT, "It changes how it prints, for a while.", line=line)
        for audiences in self._audiences.values():
            now = audiences[0].find()
            for audience in audiences:
                if audience.found != now:
                    cause = "It changes where its prints or logs go."
                    raise Refusal(Kind.EFFECT, cause, line=audience.line)
            if isolated_objects(self._snapshot, now) is None:
                cause = "The code that gets its prints or logs shares state with it."
                raise Refusal(Kind.EFFECT, cause, line=audiences[0].line)
        for display, line in self._displays.values():
            if not self._is_only_called(display):
                source = self._snapshot.nodes.source_of(display)
                cause = f"It reports to {source}, which shares state with it or may raise."
                raise Refusal(Kind.EFFECT, cause, line=line)
            del self._snapshot.namespaces[id(slot_value(display, "__dict__"))]
