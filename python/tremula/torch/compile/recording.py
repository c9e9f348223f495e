"""Makes one real call, with all that watches it, and sums up what it did."""

import contextlib
import functools
import gc
import json
import pickle
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tremula._engine import Load
from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.compile.autograd.gradients import Gradients
from tremula.torch.compile.outcome import Change, NewTensor, Outcome, ReplacedGrad
from tremula.torch.compile.rewrites import Rewrites
from tremula.torch.effects import arrays
from tremula.torch.effects import changes as effects
from tremula.torch.effects.numbers import Numbers, is_number
from tremula.torch.effects.stand_ins import StandIns
from tremula.torch.effects.templates import Templates
from tremula.torch.obstacles import Kind, Obstacles, Pause
from tremula.torch.reads.attributes import Attributes
from tremula.torch.reads.frames import Frames
from tremula.torch.reads.snapshot import Snapshot
from tremula.torch.tape.buffers import Buffers
from tremula.torch.tape.entries import Owner
from tremula.torch.tape.recorder import Recorder
from tremula.torch.tape.regions import Regions


def _numpys_random_state() -> bytes:
    return pickle.dumps(np.random.get_state())


def _number_as_json(encoder: Any, value: Any, default: Any = json.JSONEncoder.default) -> Any:
    """Loggers need this: the encoder's C takes only real floats."""
    return value.pinned() if is_number(value) else default(encoder, value)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Recording:
    def __init__(self, varies: Callable[[str, Any], bool], gates_leaves: bool) -> None:
        self.obstacles, self._pause = Obstacles(), Pause()
        layers: dict[int, str] = {}
        self.buffers = Buffers()
        self.recorder = Recorder(self.buffers, self.obstacles, self._pause, layers)
        self.numbers = Numbers(self.recorder, self._pause)
        self.snapshot = Snapshot(
            self.recorder, self.numbers, self.obstacles, layers, varies, gates_leaves
        )
        self.snapshot.on_reach = self._watch
        self._attributes = Attributes(self.snapshot, self.obstacles, self._pause)
        self._frames = Frames(
            self.snapshot, self._attributes, StandIns(self.numbers), self.obstacles, self._pause
        )
        self._rewrites = Rewrites(self.recorder, self.numbers, self._pause)
        self._gradients = Gradients(self.snapshot.tensors, self.recorder)
        self._thread = threading.get_ident()
        self.outcome: Outcome | None = None
        # Sees the result with its stand-ins, while operators are still recorded.
        self.on_result: Callable[[Any], None] = lambda _: None

    def _watch(self, value: Any) -> None:
        if type(value) is types.FunctionType:
            self._frames.watch(value)
        else:
            self._attributes.watch(value)

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Has the effect and the result of the plain call, whatever becomes of the recording."""
        result, collects = None, gc.isenabled()
        gc.disable()  # or other objects' finalizers would seem to be part of the call
        self._pause.__enter__()
        try:
            with contextlib.closing(self._attributes):
                given = args, kwargs
                with self.obstacles.catching(line=""):
                    given = self._start(function, args, kwargs)
                settings = private.ambient_settings(), _numpys_random_state()
                with self._watching():
                    result = function(*given[0], **given[1])
                    with self._pause:
                        self.on_result(result)
                self._compare(*settings)
                self._sum_up(result)
        finally:
            self.numbers.is_recording = False
            result = effects.remove_stand_ins(self.snapshot, result)
            if collects:
                gc.enable()
        return result

    def _start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        snapshot = self.snapshot
        torch.clear_autocast_cache()  # its tensors are older than the call, and out of reach
        self.recorder.generators.add(torch.default_generator)
        self._attributes.patch(torch.Tensor)
        node = snapshot.nodes.add(Load.Arguments, 0, None, "arguments")
        given = snapshot.reach(node, (args, dict(kwargs)), replaceable=True)
        snapshot.root(function, getattr(function, "__name__", "self"))
        for hooks in private.GLOBAL_HOOKS:
            snapshot.root(hooks, "the global hooks")
        return given

    @contextlib.contextmanager
    def _watching(self, is_trial: bool = False) -> Iterator[None]:
        active.recorded_scan = self.recorder.scan
        try:
            with (
                private.around_backward(functools.partial(self._run_backward, is_trial)),
                _replaced(torch, "from_numpy", arrays.from_numpy),
                _replaced(json.JSONEncoder, "default", _number_as_json),
                self.recorder,
                self._rewrites,
                self._frames,
            ):
                self._pause.depth = 0
                try:
                    yield
                finally:
                    self._pause.depth = 1
        finally:
            active.recorded_scan = None

    def _run_backward(
        self, is_trial: bool, run: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        roots, _, keeps_graph, *_ = args
        if threading.get_ident() != self._thread:
            return run(*args, **kwargs)
        handles = []
        with self._pause, private.unrecorded(), self.obstacles.catching():
            if not is_trial:
                handles = self._gradients.before_backward(roots, keeps_graph)
        try:
            with self._rewrites:  # PyTorch has set it aside, but hooks need it too
                return run(*args, **kwargs)
        finally:
            with self._pause:
                for handle in handles:
                    handle.remove()

    def _compare(self, settings: Any, random_state: bytes) -> None:
        self.recorder.generators.finish()
        if private.ambient_settings() != settings:
            self.obstacles.add(
                Kind.EFFECT, "It leaves one of PyTorch's global settings changed.", line=""
            )
        if _numpys_random_state() != random_state:
            self.obstacles.add(
                Kind.EFFECT,
                "It draws NumPy's random numbers. Use PyTorch's, or pass them in as a tensor.",
                "",
                "",
            )

    def _sum_up(self, result: Any) -> None:
        if self.obstacles.first:
            return
        with self.obstacles.catching(line=""):
            self._gradients.added_hooks = self._frames.added_hooks
            templates = Templates(self.snapshot, self.recorder)
            found = effects.find_changes(self.snapshot, self.recorder)
            made = templates.of(result)
            changes = [
                Change(c.make, c.node, templates.of(c.key), templates.of(c.value)) for c in found
            ]
            regions = functools.cache(self._regions)
            trial = functools.partial(self._watching, is_trial=True)
            new = [x.tensor for x in templates.tensors]
            backward = self._gradients.backward_of(new, result, trial, regions)
            if self.recorder.uses_offsets:
                for held in self.snapshot.tensors:
                    self.snapshot.tensors.read_method(held, "storage_offset")
            tensors = self.snapshot.tensors
            olds = {held.node: tensors.get(held.grad) for held in tensors}
            places = {id(x): k for k, x in enumerate(new)}
            outcome = Outcome(
                tape=regions().tape(self.recorder.entries),
                generators=tuple(self.recorder.generators.all),
                node_count=len(self.snapshot.nodes.paths),
                inputs=tuple(self.numbers.as_tensor(x) for x in self.numbers.inputs),
                tensors=tuple(
                    NewTensor(
                        regions().resolve(x.view),
                        x.uses,
                        x.tensor.requires_grad,
                        x.tensor.grad_fn is not None,
                        dict(vars(x.tensor)),
                    )
                    for x in templates.tensors
                ),
                changes=tuple(changes),
                replaced_grads=tuple(
                    ReplacedGrad(k, places[id(c.value)], old.node, regions().resolve(old.view))
                    for k, c in enumerate(found)
                    if c.key == "grad"
                    and id(c.value) in places
                    and (old := olds.get(c.node))
                    and not old.requires_grad
                ),
                modified=tuple(h.node for h in tensors if private.version(h.tensor) != h.version),
                result=made,
                backward=backward,
            )
            self.outcome = None if self.obstacles.first else outcome

    def _regions(self) -> Regions:
        owners = [Owner(held.node, held.view, held.is_input) for held in self.snapshot.tensors]
        inputs = (self.recorder.view_of(self.numbers.as_tensor(x)) for x in self.numbers.inputs)
        owners += [Owner(*pair) for pair in enumerate(inputs, len(self.snapshot.nodes.paths))]
        return Regions(owners, self.buffers)

    def release(self) -> None:
        """Lets go of the call's tensors now, since its parts refer to each other in circles."""
        for part in (self.snapshot.tensors, self.snapshot.nodes, self.snapshot, self._gradients):
            vars(part).clear()
