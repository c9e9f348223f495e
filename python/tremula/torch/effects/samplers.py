"""Follows draws from NumPy's random generators, and from Python's.

A guard repeats them on a copy, so that it changes nothing. The user's generator takes the copy's
state just before the program runs, and goes back if that fails.
"""

import copy
import functools
import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tremula._engine import Check
from tremula.torch.effects import arrays, numbers
from tremula.torch.effects.numpy_calls import NumpyCalls
from tremula.torch.effects.steps import Step, Unfollowed
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads import disguises, trust
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.reads.sources import Variable
from tremula.torch.tape.recorder import Recorder

_KINDS = np.random.Generator, np.random.RandomState, random.Random
_NO_DRAWS = {"seed", "get_state", "set_state", "spawn", "bit_generator", "shuffle", "bytes"}
_CHOICES = {"choice", "choices", "sample"}
_PYTHONS_DRAWS = {
    *("random", "uniform", "randint", "randrange", "gauss", "triangular", *_CHOICES),
    *(name for name in vars(random.Random) if name.endswith("variate")),
}


def _with_lists(state: Any) -> Any:
    """Lists compare as wholes, and NumPy sets a state from them many times as fast."""
    if type(state) is dict:
        return {key: _with_lists(part) for key, part in state.items()}
    return state.tolist() if type(state) is np.ndarray else state


def _is_pythons(generator: Any) -> bool:
    return issubclass(type(generator), random.Random)


def _library_of(generator: Any) -> str:
    return "Python" if _is_pythons(generator) else "NumPy"


def _state_of(generator: Any) -> Any:
    if _is_pythons(generator):
        return generator.getstate()
    if issubclass(type(generator), np.random.RandomState):
        return _with_lists(generator.get_state(legacy=False))
    return _with_lists(generator.bit_generator.state)


def _set_state(generator: Any, state: Any) -> None:
    if _is_pythons(generator):
        generator.setstate(state)
    elif issubclass(type(generator), np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


class Draws:
    """Those that one match of a guard makes from a generator."""

    def __init__(self, spare: Any, generator: Any) -> None:
        self.copy, self._generator, self._start = spare, generator, _state_of(generator)
        _set_state(spare, self._start)

    def commit(self) -> bool:
        """False, with nothing done, if another thread has drawn meanwhile."""
        end = _state_of(self.copy)
        if _state_of(self._generator) != self._start:
            return False
        _set_state(self._generator, end)
        return True

    def undo(self) -> None:
        _set_state(self._generator, self._start)


def commit_all(all_draws: Sequence[Draws]) -> bool:
    for place, draws in enumerate(all_draws):
        if not draws.commit():
            for earlier in all_draws[:place]:
                earlier.undo()
            return False
    return True


def _is_draw(generator: Any, name: str) -> bool:
    if _is_pythons(generator):
        return name in _PYTHONS_DRAWS and not trust.has_users_code(getattr(random.Random, name))
    return not name.startswith("_") and name not in _NO_DRAWS


def _has_only_numbers(population: Any) -> bool:
    """Python chooses the objects themselves, and a step could only give copies of them."""
    kind = disguises.real_type(population)
    if kind not in (list, tuple):
        return kind is range
    return all(type(numbers.plain(x)) in (int, float, bool) for x in population)


_lookups: dict[int, Callable[[str], Any]] = {}  # by the ids of the generators that are disguised


@functools.cache
def _watched_kind(kind: type) -> type:
    def __getattribute__(generator: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        found = _lookups[id(generator)](name) if id(generator) in _lookups else None
        return found or object.__getattribute__(generator, name)

    return type(kind.__name__, (kind,), {"__slots__": (), "__getattribute__": __getattribute__})


class Samplers:
    def __init__(self, snapshot: Snapshot, recorder: Recorder, calls: NumpyCalls) -> None:
        self._snapshot, self._recorder, self._calls = snapshot, recorder, calls
        self._disguised: list[Any] = []
        # By the id of each generator that has drawn: its step, and the state that it should have.
        self._drawn: dict[int, tuple[Step, Any]] = {}
        self.nodes: list[int] = []  # whose objects are `Draws`
        self.is_recording_here: Callable[[], bool] = lambda: False

    def watch(self, node: int, generator: Any) -> bool:
        """Tells whether it is a generator."""
        kind: type = type(generator)
        if kind not in _KINDS:
            return False
        self._snapshot.nodes.expect(node, Check.Is, generator)
        self._disguised.append(generator)
        _lookups[id(generator)] = functools.partial(self._look_up, generator)
        disguises.disguise(generator, _watched_kind(kind))
        return True

    def stand_in_for(self, node: int, method: Any) -> Any:
        """The functions of `random` and of `numpy.random` are methods of one generator."""
        kind = disguises.real_type(method.__self__)
        if kind not in _KINDS or not _is_draw(
            method.__self__, name := getattr(method, "__name__", "")
        ):
            return None
        if (
            getattr(kind, name, None) is None
            or getattr(kind, name).__get__(method.__self__) != method
        ):
            return None
        self._snapshot.nodes.expect(node, Check.Is, method)
        return self._following(method.__self__, name, method)

    def _look_up(self, generator: Any, name: str) -> Any:
        if self._recorder.pause.depth or not self.is_recording_here():
            return None
        with self._snapshot.noting():
            if not hasattr(generator, name):
                return None
            if not _is_draw(generator, name):
                cause = f"It uses {name} of one of {_library_of(generator)}'s random generators."
                raise Refusal(Kind.RANDOMNESS, cause)
            return self._following(generator, name, getattr(generator, name))
        return None

    def _following(self, generator: Any, name: str, method: Any) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if self._recorder.pause.depth or not self.is_recording_here():
                return arrays.call_with_exposed(method, args, kwargs)
            with self._recorder.pause:
                called = f"{_library_of(generator)}'s {name}()"
                try:
                    return self._draw(generator, name, args, kwargs)
                except Unfollowed:
                    cause = f"It draws with {called}, in a way that cannot be followed."
                    self._recorder.obstacles.add(Kind.RANDOMNESS, cause, "Use PyTorch's instead.")
                except Exception:
                    cause = f"{called} raised an exception, and the function went on."
                    self._recorder.obstacles.add(Kind.ODD_DATA, cause, "Test for that case first.")
                    raise
            return method(*args, **kwargs)

        self._snapshot.replace(method, draw)
        return draw

    def _draw(self, generator: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not self._calls.can_follow():
            raise Unfollowed
        if (
            _is_pythons(generator)
            and name in _CHOICES
            and not (args and _has_only_numbers(args[0]))
        ):
            raise Unfollowed
        with self._snapshot.noting():
            self._check()
        step = self._drawn[id(generator)][0] if id(generator) in self._drawn else None
        step = step or self._first_step(generator)
        result = self._calls.draw(arrays.method_named(name), step, args, kwargs)
        self._drawn[id(generator)] = step, _state_of(generator)
        return result

    def _first_step(self, generator: Any) -> Step:
        nodes = self._snapshot.nodes
        begin = functools.partial(Draws, copy.deepcopy(generator), generator)
        self.nodes.append(
            node := nodes.apply(begin, [], Variable(f"{_library_of(generator)}'s random numbers"))
        )
        nodes.expect(node, Check.Type, Draws)
        return Step(generator, nodes.call(node, operator.attrgetter("copy")), is_drawn=True)

    def _check(self) -> None:
        if any(_state_of(step.value) != state for step, state in self._drawn.values()):
            cause = "Code that cannot be followed draws from its random generator too."
            raise Refusal(Kind.RANDOMNESS, cause, "Give the function a generator of its own.")

    finish = _check

    def close(self) -> None:
        while self._disguised:
            del _lookups[id(generator := self._disguised.pop())]
            disguises.reveal(generator)
