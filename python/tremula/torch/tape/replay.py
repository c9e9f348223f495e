"""Plays a tape to the tracer, which gives its program."""

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.values import Value
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture import control
from tremula.torch.capture.active import active
from tremula.torch.capture.ops.preconditions import require_probabilities
from tremula.torch.capture.origins import Origin, Origins
from tremula.torch.capture.tracer import Tracer
from tremula.torch.dtypes import TorchGraph, engine_dtype
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.private import pytree
from tremula.torch.tape import draws
from tremula.torch.tape.entries import (
    Assumption,
    Buffer,
    Entry,
    Finite,
    GeneratorArgument,
    Mark,
    Operation,
    Region,
    Rewind,
    Scan,
    Tape,
    View,
)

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


class _RecordedOrigins(Origins):
    def __init__(self) -> None:
        super().__init__({}, lambda: (0, 0))
        self.origin = Origin("", "", 0, 0)

    def current(self) -> Origin:
        return self.origin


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
        self.graph, self._origins = _Graph(), _RecordedOrigins()
        self._tracer = Tracer(self.graph, self._origins, trap_floating_point=False)
        self._tracer.checks_preconditions = True
        self.host_functions: list[Any] = self._tracer.host_ops
        self.generators: set[torch.Generator] = set()
        self.inputs: list[Region] = []
        self.variables: list[Region] = []
        self.scratch: set[Region] = set()  # what is written to these is dropped
        self._initial: dict[Region, tuple[torch.Tensor, Value]] = {}
        self._storages: dict[Buffer, torch.UntypedStorage] = {}
        self._fakes: dict[View, torch.Tensor] = {}
        self._saved_states: dict[Mark, draws.SavedState] = {}
        self._position: tuple[Sequence[Entry], int] = (), 0  # of the entry that is being played
        self._drawn: collections.deque[tuple[draws.Draw, list[Value]]] = collections.deque()

    def _fake_on(self, nbytes: int, view: View) -> torch.Tensor:
        if view.buffer not in self._storages or view.is_empty:
            self._storages[view.buffer] = torch.UntypedStorage(nbytes, device="meta")
        meta = torch.empty(0, dtype=view.dtype, device="meta")
        meta.set_(self._storages[view.buffer], view.offset, view.shape, view.strides)
        return private.FakeTensor(self._tracer.fake_mode, meta, torch.device("cpu"))

    def fake(self, view: View) -> torch.Tensor:
        if view not in self._fakes:
            buffer = view.buffer
            is_first = buffer not in self._storages
            self._fakes[view] = self._fake_on(max(buffer.nbytes, view.span), view)
            if is_first and buffer.constant and buffer.first_layout:
                constant = self._tracer.value_of(buffer.constant.tensor())
                first = self.fake(View(buffer, *buffer.first_layout))
                self._tracer.storages.define_everywhere(first, constant)
        return self._fakes[view]

    def value_of(self, view: View) -> Value:
        return self._tracer.value_of(self.fake(view))

    def in_memory_order(self, view: View) -> Value:
        return self.value_of(view).permute(view.as_real.memory_order)

    def define(self, view: View, value: Value) -> None:
        self._tracer.storages.write(self.fake(view), value)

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
        entries, region_of = self.tape.entries, self.tape.region_of
        used = [*(view for entry in entries for view in entry.operands), *results]
        writes = (view for x in entries if isinstance(x, Operation) for view in x.written)
        written = {region_of(view) for view in writes if view.buffer.is_old}
        for region in dict.fromkeys(region_of(view) for view in used if view.buffer.is_old):
            dtype, shape = region.dtype, region.shape
            value = self.source_of(region, region in written)
            if len(shape) == 1:  # so that a strided slice with a short last row is still a slice
                row = max(s for _, view, _ in region.owners for s in (1, *view.as_real.strides))
                value = value.pad_axis(0, 0, -(-shape[0] // row) * row) if row < shape[0] else value
            strides = tuple(math.prod(value.shape[a + 1 :]) for a in range(value.rank))
            whole = View(region.buffer, value.shape, strides, 0, dtype)
            fake = self._fake_on(whole.span, whole)
            self._tracer.storages.define_everywhere(fake, value)
            self._initial[region] = fake, value

    def play(self, entries: Sequence[Entry]) -> None:
        for place, entry in enumerate(entries):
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
        elif isinstance(entry, Assumption):
            value = self.value_of(entry.view)
            differs = value.ne(self._tracer.value_of(entry.values.tensor()))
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

    def _fakes_in(self, structure: Any) -> Any:
        if isinstance(structure, tuple):
            return [self._fakes_in(item) for item in structure]
        if isinstance(structure, GeneratorArgument):
            return None  # the draw's key stands for it
        return self.fake(structure) if isinstance(structure, View) else structure

    def _operate(self, entry: Operation) -> None:
        kwargs = {key: self._fakes_in(x) for key, x in entry.kwargs}
        results = self._tracer.dispatch(entry.op, self._fakes_in(entry.args), kwargs)
        parts = [results] if isinstance(results, torch.Tensor) else pytree.tree_leaves(results)
        for view, fake in zip(entry.results, parts):
            if view is None or fake is None or view.is_empty or view in entry.written:
                continue
            if fake.shape == view.shape:  # else it is scratch, whose use would be refused
                value = self._tracer.value_of(fake)
                self.define(view, value if view.dtype.is_complex else value.to(view.dtype))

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
        planned = draws.next_draws(rest, self._generators, is_due)
        if not planned:
            return
        operands = [self.in_memory_order(view) for view in planned[0].operands]
        types = [_type_in_memory(view) for draw in planned for view in draw.results]
        values = iter(self._call_host(draws.Draws(planned), operands, types))
        for draw in planned:
            self._drawn.append((draw, [_from_memory_order(next(values), x) for x in draw.results]))

    def _scan(self, scan: Scan) -> None:
        def iteration(carries: control.Tensors, rows: control.Tensors) -> tuple[Any, Any]:
            for view, fake in zip(scan.body_inputs, [*carries, *rows]):
                self.define(view, self._tracer.value_of(fake))
            self.play(scan.body)
            results = self._fakes_in(scan.body_results)
            return results[: scan.carries], results[scan.carries :]

        self.graph.check_assumptions()
        inputs = self._fakes_in(scan.inputs)
        with active.set(self._tracer):
            last, stacks = control.scan(
                iteration, inputs[: scan.carries], inputs[scan.carries :], scan.reverse
            )
        for view, fake in zip(scan.results, last + stacks):
            self.define(view, self._tracer.value_of(fake))

    def commit(self) -> set[Region]:
        """Writes the regions that have changed, and gives them."""
        self.graph.check_assumptions()
        written = set()
        for region, (fake, initial) in self._initial.items():
            if (value := self._tracer.value_of(fake)) is initial or region in self.scratch:
                continue
            if region not in self.variables:
                cause = "An operator writes to an argument without saying so."
                raise Refusal(Kind.OPERATOR, cause, "Pass it a copy.", "")
            value = value if value.shape == region.shape else value.narrow(0, 0, region.shape[0])
            self._write(region, value)
            written.add(region)
        return written

    def _write(self, region: Region, value: Value) -> None:
        self.graph.engine.write(self.variables.index(region), value.node)

    def overwrite(self, region: Region, view: View) -> None:
        """Puts a dense view's elements in a region that the program does not use otherwise."""
        value = self.in_memory_order(view)
        self.graph.engine.write(self._declare(region), value.node)

    def finish(self, outputs: Sequence[Value]) -> _engine.Program:
        return self.graph.engine.finish([x.node for x in outputs])
