"""Plays a tape, which gives its program."""

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.progress import CompileProgress
from tremula.core.values import Value
from tremula.errors import Error
from tremula.torch.capture import control
from tremula.torch.capture.active import active
from tremula.torch.capture.aliasing import Contents
from tremula.torch.capture.ops.preconditions import require_probabilities
from tremula.torch.dtypes import TorchGraph, engine_dtype
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape import draws
from tremula.torch.tape.entries import (
    Assumption,
    Entry,
    Finite,
    Mark,
    Operation,
    Region,
    Rewind,
    Scan,
    Tape,
    View,
)
from tremula.torch.tape.memory import Memory
from tremula.torch.tape.operations import Operations, RecordedOrigins
from tremula.torch.tape.repeats import Repeats

_FAILED_ASSUMPTION = "The call takes another path than the recorded one."


class _Graph(TorchGraph):
    """Assumptions are checked together, but before anything that fails unless they hold."""

    def __init__(self) -> None:
        super().__init__()
        self.violations: list[Value] = []  # true where an assumption fails

    def check_assumptions(self) -> None:
        if self.violations:
            super().check(functools.reduce(operator.or_, self.violations), 1, _FAILED_ASSUMPTION)
            self.violations = []

    def check(self, x: Value, limit: int, message: str) -> None:
        self.check_assumptions()
        super().check(x, limit, message)

    def host_call(self, *args: Any) -> list[_engine.Node]:  # type: ignore[override]
        self.check_assumptions()
        return super().host_call(*args)

    def use_key(self, key: Value) -> None:
        self.fixed_key, self.random_streams = key, 0

    def random_key(self) -> Value:
        assert self.fixed_key, "a draw must bring its key"
        return self.fixed_key


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    outer = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(outer)


def _type_in_memory(view: View) -> _engine.Type:
    real = view.as_real
    return _engine.Type(engine_dtype(real.dtype), [real.shape[a] for a in real.memory_order])


def _from_memory_order(value: Value, view: View) -> Value:
    order = view.as_real.memory_order
    return value.permute([order.index(a) for a in range(len(order))])


class Replay:
    def __init__(self, tape: Tape, generators: Sequence[torch.Generator] = ()) -> None:
        """`generators` are those that the tape numbers."""
        self.tape, self._generators = tape, generators
        self.graph, self._origins = _Graph(), RecordedOrigins()
        self.graph.is_sample = tape.is_sample
        self._memory = Memory(self.graph)
        self._operations = Operations(self.graph, self._memory, self._origins)
        self._repeats = Repeats(self.graph, self._memory, self._operations)
        self.host_functions = self._operations.host_functions
        self.generators: set[torch.Generator] = set()
        self.inputs: list[Region] = []
        self.variables: list[Region] = []
        self.scratch: set[Region] = set()  # what is written to these is dropped
        self._initial: dict[Region, Contents] = {}
        self._variable_numbers: dict[Region, int] = {}
        self._saved_states: dict[Mark, draws.SavedState] = {}
        self._position: tuple[Sequence[Entry], int] = (), 0  # of the entry that is being played
        self._drawn: collections.deque[tuple[draws.Draw, list[Value]]] = collections.deque()

    def value_of(self, view: View) -> Value:
        return self._memory.read(view)

    def in_memory_order(self, view: View) -> Value:
        return self.value_of(view).permute(view.as_real.memory_order)

    def define(self, view: View, value: Value) -> None:
        self._memory.write(view, value)

    def add_input(self, view: View) -> None:
        """A dense view, which each call brings."""
        given = Value(self.graph, self.graph.engine.input(_type_in_memory(view)))
        self.define(view, _from_memory_order(given, view))

    def source_of(self, region: Region, is_written: bool) -> Value:
        if not is_written and any(owner.is_input for owner in region.owners):
            self.inputs.append(region)
            return self.graph.input(region.dtype, region.shape)
        return Value(self.graph, self.graph.engine.read(self._declare(region)))

    def _declare(self, region: Region) -> int:
        self.variables.append(region)
        return self.graph.declare(
            str(len(self.variables)), region.dtype, region.shape, is_bound=True
        )

    def bind(self, results: Iterable[View] = ()) -> None:
        """Makes an input or a variable of each region that the tape or the results use."""
        entries = self.tape.entries
        used = [*(view for entry in entries for view in entry.operands), *results]
        writes = (view for x in entries if isinstance(x, Operation) for view in x.written)
        written = {view.buffer.number for view in writes if view.buffer.is_old}
        for number in dict.fromkeys([view.buffer.number for view in used if view.buffer.is_old]):
            region = self.tape.regions[number]
            shape = region.shape
            value = self.source_of(region, number in written)
            if len(shape) == 1:  # so that a strided slice with a short last row is still a slice
                row = max(s for _, view, _ in region.owners for s in (1, *view.as_real.strides))
                if row < shape[0] and shape[0] % row:
                    value = value.pad_axis(0, 0, -(-shape[0] // row) * row)
            self._initial[region] = self._memory.bind(region.buffer, value)

    def play(self, entries: Sequence[Entry], progress: CompileProgress | None = None) -> None:
        for place, entry in enumerate(entries):
            if progress and place % 64 == 0:
                progress("capture", place / len(entries))
            self._position = entries, place
            if not isinstance(entry, Mark | Rewind):
                self._origins.origin = entry.origin
            try:
                if place == 0 and self._generators:
                    self._draw_ahead(is_due=False)
                self._play(entry)
            except Refusal:
                raise
            except Error as error:
                raise Refusal(Kind.OPERATOR, error.message, "", self._origins.origin.line) from None
            except Exception as error:  # PyTorch's shape rules and decompositions raise many kinds
                name, reason = getattr(entry, "name", "A loop"), str(error).partition("\n")[0]
                cause = f"{name} cannot be compiled ({reason})."
                raise Refusal(Kind.OPERATOR, cause, line=self._origins.origin.line) from error

    def _play(self, entry: Entry) -> None:
        if isinstance(entry, Operation):
            run = self._operate if entry.generator is None else self._draw
            if entry.default_dtype is torch.get_default_dtype():
                run(entry)
            else:
                with _default_dtype(entry.default_dtype):
                    run(entry)
        elif isinstance(entry, Assumption) and entry.is_size:
            self.graph.engine.set_origin(*entry.origin)
            self.graph.assume_size(self.value_of(entry.view), int(entry.values.tensor()))
        elif isinstance(entry, Assumption):
            value = self.value_of(entry.view)
            differs = value.ne(self._memory.literal(entry.values))
            self.graph.violations.append(differs.reduce("max", range(differs.rank)))
        elif isinstance(entry, Finite):
            values = [self.value_of(view).to(torch.float64) for view in entry.views]
            total = functools.reduce(operator.add, values)  # finite only if they all are
            self.graph.violations.append(~(total.map("abs") < math.inf))
        elif isinstance(entry, Scan):
            self._scan(entry)
        else:
            self._save_or_rewind(entry)

    def _save_or_rewind(self, entry: Mark | Rewind) -> None:
        if isinstance(entry, Rewind):
            self._call_host(draws.RestoredState(self._saved_states[entry.mark]), [], [])
        else:
            self._saved_states[entry] = draws.SavedState(self._generators[entry.generator])
            self._call_host(self._saved_states[entry], [], [])

    def _operate(self, entry: Operation) -> None:
        self.graph.engine.set_origin(*entry.origin)
        # A check must follow that of the assumptions so far, which no copy would make.
        self._repeats.add(entry, may_copy_checks=not self.graph.violations)

    def _call_host(
        self, function: Any, operands: list[Value], results: list[_engine.Type]
    ) -> list[Value]:
        self.graph.engine.set_origin(*self._origins.origin)
        nodes = [x.node for x in operands]
        given = self.graph.host_call(len(self.host_functions), function.name, nodes, results)
        self.host_functions.append(function)
        return [Value(self.graph, node) for node in given]

    def _draw(self, entry: Operation) -> None:
        assert entry.generator is not None
        self.generators.add(self._generators[entry.generator])
        results = [view for view in entry.results if view]
        if any(view not in results for view in entry.written):
            raise Refusal(Kind.OPERATOR, f"{entry.op} cannot be compiled.", line=entry.origin.line)
        if not self._drawn:
            self._draw_ahead(is_due=True)
        draw, values = self._drawn.popleft()
        for view, value in zip(results, values):
            if draw.probabilities:
                probabilities = self.value_of(draw.probabilities)
                require_probabilities(probabilities)
                value = value < probabilities.to(value.dtype)
            self.define(view, value.to(view.as_real.dtype))

    def _draw_ahead(self, is_due: bool) -> None:
        entries, place = self._position
        rest = (entries[later] for later in range(place, len(entries)))
        planned = draws.next_draws(rest, self._generators, is_due, self.tape.is_sample)
        if not planned:
            return
        operands = [self.in_memory_order(view) for view in planned[0].operands]
        types = [_type_in_memory(view) for draw in planned for view in draw.results]
        values = iter(self._call_host(draws.Draws(planned), operands, types))
        for draw in planned:
            self._drawn.append((draw, [_from_memory_order(next(values), x) for x in draw.results]))

    def _scan(self, scan: Scan) -> None:
        tracer = self._operations.tracer

        def iteration(carries: control.Tensors, rows: control.Tensors) -> tuple[Any, Any]:
            for view, fake in zip(scan.body_inputs, [*carries, *rows]):
                self.define(view, tracer.value_of(fake))
            self.play(scan.body)
            results = self._operations.fakes_in(scan.body_results)
            return results[: scan.carries], results[scan.carries :]

        self.graph.check_assumptions()
        inputs = self._operations.fakes_in(scan.inputs)
        with active.set(tracer):
            last, stacks = control.scan(
                iteration, inputs[: scan.carries], inputs[scan.carries :], scan.reverse
            )
        for view, fake in zip(scan.results, last + stacks):
            self.define(view, tracer.value_of(fake))

    def commit(self) -> set[Region]:
        """Writes the regions that have changed, and gives them."""
        self.graph.check_assumptions()
        written = set()
        self._variable_numbers = {region: k for k, region in enumerate(self.variables)}
        for region, initial in self._initial.items():
            value = self._memory.read_as(region.buffer, initial)
            if value is initial.value or region in self.scratch:
                continue
            if region not in self._variable_numbers:
                cause = "An operator writes to an argument without saying so."
                raise Refusal(Kind.OPERATOR, cause, "Pass it a copy.", "")
            value = value if value.shape == region.shape else value.narrow(0, 0, region.shape[0])
            self._write(region, value)
            written.add(region)
        return written

    def _write(self, region: Region, value: Value) -> None:
        self.graph.engine.write(self._variable_numbers[region], value.node)

    def overwrite(self, region: Region, view: View) -> None:
        """Puts a dense view's elements in a region that the program does not use otherwise."""
        value = self.in_memory_order(view)
        self.graph.engine.write(self._declare(region), value.node)

    def finish(self, outputs: Sequence[Value]) -> _engine.Program:
        return self.graph.engine.finish([x.node for x in outputs])
