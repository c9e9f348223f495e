"""Makes one real call, with all that watches it."""

import contextlib
import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tremula.torch import private
from tremula.torch.capture.active import active
from tremula.torch.compile.autograd.gradients import Gradients
from tremula.torch.compile.blame import Blame, places_below
from tremula.torch.compile.modes import Modes
from tremula.torch.compile.prediction import read_number
from tremula.torch.compile.rewrites import Rewrites
from tremula.torch.compile.trace import Trace
from tremula.torch.compile.unfusing import unfused
from tremula.torch.effects.formulas import FormulaBuilder, Number
from tremula.torch.effects.originals import restore_originals
from tremula.torch.effects.stand_ins import StandIns
from tremula.torch.obstacles import Kind, Obstacles, Pause
from tremula.torch.reads.sources import Source
from tremula.torch.reads.tracker import Tracker
from tremula.torch.tape.buffers import Buffers
from tremula.torch.tape.recorder import Recorder


class Recording:
    """`call` has the effect and the result of the plain call, whatever becomes of the recording."""

    def __init__(
        self,
        varies: Callable[[Source, Any], bool] = lambda *_: False,
        gates_leaves: bool = False,
        is_sample: bool = False,
    ) -> None:
        """`is_sample` is for one of several calls from which varying sizes are worked out."""
        self.obstacles, self._pause, self.buffers = Obstacles(), Pause(), Buffers()
        self._pause.depth = 1
        self._layers: dict[int, str] = {}
        self._wrapped: list[weakref.ref[Any]] = []
        self.recorder = Recorder(self.buffers, self.obstacles, self._pause, self._layers)
        self.recorder.shapings = [] if is_sample else None
        self.tracker = Tracker(self.obstacles, self._pause, self.buffers)
        self.snapshot = self.tracker.snapshot
        self.stand_ins = StandIns(self.tracker, self.recorder, self._pause, varies, is_sample)
        self.numbers = self.stand_ins.numbers
        self.gradients = Gradients(self.snapshot.tensors, self.recorder)
        self.formulas: FormulaBuilder = FormulaBuilder(self._predicted_leaf)
        self.trace = Trace(self.snapshot.nodes.node_of, self.formulas.slot_of)
        self._rewrites = Rewrites(
            self.recorder, self.stand_ins, self.snapshot.watched, self.trace, self._pause
        )
        self._modes = Modes(self.recorder, self._rewrites, self._pause)
        self._thread, self._collects = threading.get_ident(), gc.isenabled()
        if torch.is_grad_enabled():
            self.snapshot.tensors.needs_gate = lambda x: gates_leaves or not x.is_leaf
        self.tracker.on_object = self._on_object
        self.tracker.frames.around["step"] = functools.partial(unfused, self.snapshot)
        self.tracker.frames.on_stopped = self._modes.remove_if_safe
        self.obstacles.on_first = self._on_obstacle
        self.blame: Blame | None = None
        self.accumulates = False  # gradients, as `backward()` does and `autograd.grad` does not
        self._caller: types.FrameType | None = None  # while the call runs
        # Sees the result with its stand-ins, while operators are still recorded.
        self.on_result: Callable[[Any], None] = lambda _: None
        # Told of each backward pass after an obstacle, until it answers True.
        self.on_unseen_backward: Callable[[], bool] = lambda: False

    def _predicted_leaf(self, number: Number) -> Callable[..., Any]:
        if (node := number.node) is not None:
            return lambda objects, _: objects[node]
        return read_number(len(self.formulas.formulas.steps))

    def _on_object(self, value: Any) -> None:
        if issubclass(type(value), torch.Generator):
            self.recorder.generators.add(value)
        elif issubclass(type(value), torch.optim.Optimizer):
            self.stand_ins.add_optimizer(value)
        elif issubclass(type(value), torch.nn.Module):
            self._layers[id(value)] = str(self.snapshot.nodes.source_of(value))
            if issubclass(type(value), DistributedDataParallel):
                self._wrapped.append(weakref.ref(value))

    def _on_obstacle(self) -> None:
        if self._caller and threading.get_ident() == self._thread:
            with self._pause:
                node = self.snapshot.last_node
                source = None if node is None else self.snapshot.nodes.sources[node]
                self.blame = Blame(places_below(self._caller), source, tuple(self._wrapped))
        with self._pause:
            self.snapshot.tensors.open_gates()
        self._stop_observing()

    def _stop_observing(self) -> None:
        self.tracker.stop()
        self.stand_ins.close()
        self._modes.withdraw()
        if self._collects:
            gc.enable()

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        sum_up: Callable[[Any], object],
    ) -> Any:
        """If there was no obstacle, `sum_up` sees the result while it still has its stand-ins."""
        result, given, self._caller = None, (args, kwargs), sys._getframe()
        gc.disable()  # or other objects' finalizers would seem to be part of the call
        try:
            with private.without_function_hooks(), self.obstacles.catching(line=""):
                given = self._start(function, args, kwargs)
            if self.obstacles.first:
                return (result := function(*args, **kwargs))
            settings = private.ambient_settings()
            with self.watching():
                result = function(*given[0], **given[1])
                self._caller = None
                with self._pause:
                    self.on_result(result)
                    self.stand_ins.edges.finish()
            self.recorder.generators.finish()
            if self.stand_ins.sizes:
                self.stand_ins.sizes.close()
            if private.ambient_settings() != settings:
                cause = "It leaves one of PyTorch's global settings changed."
                self.obstacles.add(Kind.EFFECT, cause, line="")
            if not self.obstacles.first:
                with self.obstacles.catching(line=""):
                    sum_up(result)
        finally:
            self._caller = None
            self._stop_observing()
            result = restore_originals(self.snapshot, result)
        return result

    def _start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch.clear_autocast_cache()  # its tensors are older than the call, and out of reach
        self.recorder.generators.add(torch.default_generator)
        return self.tracker.start(function, args, kwargs)

    @contextlib.contextmanager
    def watching(self, is_trial: bool = False) -> Iterator[None]:
        """`is_trial` is for work that the call did not ask for."""
        active.recorded_scan, sizes = self._scan, self.stand_ins.sizes if is_trial else None
        try:
            if sizes and not self.obstacles.first:
                sizes.open()
            with (
                private.around_backward(functools.partial(self._run_backward, is_trial)),
                self.trace.muted() if is_trial else contextlib.nullcontext(),
                self._modes.entered(),
            ):
                with self.tracker.watching():
                    yield
                if not (is_trial or self.obstacles.first):
                    self.stand_ins.finish()
                elif sizes:
                    sizes.finish()
        finally:
            active.recorded_scan = None
            if sizes:
                sizes.close()

    def _scan(self, *args: Any) -> Any:
        with self.trace.muted():
            return self.recorder.scan(*args)

    def _run_backward(
        self, is_trial: bool, run: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        roots, _, keeps_graph, *rest = args
        inputs = rest[1] if len(rest) > 1 else kwargs.get("inputs")
        if threading.get_ident() != self._thread:
            return run(*args, **kwargs)
        if self.obstacles.first and not is_trial and self.on_unseen_backward():
            # Programs that are made during the rest of the call must not count on its patches.
            private.run_backward_by(run)
            self._modes.undo_patches()
        self.accumulates |= not is_trial and kwargs.get("accumulate_grad", True)
        nodes: set[Any] = set()
        spends_all = not (inputs or keeps_graph)
        with contextlib.ExitStack() as stack:
            self._modes.backward_passes += 1
            stack.callback(self._end_backward, handles := [])
            if not (is_trial or self.obstacles.first):
                with self.snapshot.noting():
                    nodes = self.gradients.before_backward(roots)
                    if inputs and not keeps_graph:  # only the nodes that lead to those will run
                        handles += self.gradients.spend_as_they_run(nodes)
            if not self.obstacles.first:
                stack.enter_context(self._rewrites)  # PyTorch has set it aside, but hooks need it
            try:
                result = run(*args, **kwargs)
            except Exception:
                if nodes and spends_all:  # an unknown part of them has run
                    with self._pause:
                        cause = "A backward pass raised an exception, and the function went on."
                        self.obstacles.add(Kind.ODD_DATA, cause, "Test for that case instead.")
                raise
        if spends_all:
            self.gradients.spend(nodes)
        return result

    def _end_backward(self, handles: list[Any]) -> None:
        self._modes.backward_passes -= 1
        with self._pause:
            for handle in handles:
                handle.remove()

    def release(self) -> None:
        """Lets go of the call's objects now, since its parts refer to each other in circles."""
        self.tracker.release()
        self.recorder.entries.clear()
        self.stand_ins.edges.release()
        for part in (self.gradients, self.trace, self.numbers, self.buffers):
            vars(part).clear()
