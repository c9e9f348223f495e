"""Plays a tape to the tracer, which gives its program."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.values import Value
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture import control
from tremula.torch.capture.active import active
from tremula.torch.capture.origins import Origin, Origins
from tremula.torch.capture.tracer import Tracer
from tremula.torch.dtypes import TorchGraph, engine_dtype
from tremula.torch.private import pytree
from tremula.torch.refusals import Refusal
from tremula.torch.tape import draws
from tremula.torch.tape.entries import (
    Assumption,
    Buffer,
    Entry,
    Mark,
    Operation,
    Rewind,
    Scan,
    View,
)
from tremula.torch.tape.regions import Region, Regions

FAILED_ASSUMPTION = "The call takes another path than the recorded one."


class _Graph(TorchGraph):
    """Assumptions are checked together, but before anything that fails unless they hold."""

    def __init__(self) -> None:
        super().__init__()
        self.doubts: list[Value] = []  # true where an assumption fails

    def check_assumptions(self) -> None:
        if self.doubts:
            super().check(functools.reduce(operator.or_, self.doubts), 1, FAILED_ASSUMPTION)
            self.doubts = []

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


def _is_old(view: View) -> bool:
    return view.buffer.address is not None and not view.is_empty


class Replay:
    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self.graph, self._origins = _Graph(), _RecordedOrigins()
        self._tracer = Tracer(self.graph, self._origins, trap_floating_point=False)
        self.host_functions: list[Any] = self._tracer.host_ops
        self.generators: set[torch.Generator] = set()
        self.inputs: list[Region] = []
        self.variables: list[Region] = []
        self.scratch: set[Region] = set()  # what is written to these is dropped
        self._initial: dict[Region, tuple[torch.Tensor, Value]] = {}
        self._storages: dict[Buffer | Region, torch.UntypedStorage] = {}
        self._fakes: dict[View, torch.Tensor] = {}
        self._saved_states: dict[Mark, draws.SavedState] = {}

    def _fake_on(
        self, memory: Buffer | Region, nbytes: int, view: View, offset: int
    ) -> torch.Tensor:
        if memory not in self._storages:
            self._storages[memory] = torch.UntypedStorage(nbytes, device="meta")
        meta = torch.empty(0, dtype=view.dtype, device="meta")
        meta.set_(self._storages[memory], offset, view.shape, view.strides)
        return private.FakeTensor(self._tracer.fake_mode, meta, torch.device("cpu"))

    def fake(self, view: View) -> torch.Tensor:
        if view not in self._fakes:
            buffer = view.buffer
            if view.is_empty:
                fake = self._fake_on(Buffer(0), 0, view, 0)
            elif buffer.address is not None:
                region = self._regions.of(view, self._origins.origin.line)
                offset = (view.address - region.start) // view.dtype.itemsize
                fake = self._fake_on(region, region.end - region.start, view, offset)
            else:
                is_first = buffer not in self._storages
                fake = self._fake_on(buffer, max(buffer.nbytes, view.span), view, view.offset)
                if is_first and buffer.constant is not None and buffer.first_view:
                    constant = self._tracer.value_of(buffer.constant)
                    self._tracer.storages.define_everywhere(self.fake(buffer.first_view), constant)
            self._fakes[view] = fake
        return self._fakes[view]

    def value_of(self, view: View) -> Value:
        return self._tracer.value_of(self.fake(view))

    def in_memory_order(self, view: View) -> Value:
        return self.value_of(view).permute(view.as_real.memory_order)

    def define(self, view: View, value: Value) -> None:
        self._tracer.storages.write(self.fake(view), value)

    def add_input(self, view: View) -> None:
        """A dense view, which each call brings."""
        real = view.as_real
        order = real.memory_order
        given = self.graph.input(real.dtype, [real.shape[a] for a in order])
        self.define(view, given.permute([order.index(a) for a in range(len(order))]))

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

    def bind(self, entries: Sequence[Entry], results: Iterable[View]) -> None:
        """Makes an input or a variable of each region that they use."""
        uses = [
            (v, getattr(e, "origin", self._origins.origin).line)
            for e in entries
            for v in e.operands
        ]
        uses += [(view, "") for view in results]
        regions = dict.fromkeys(
            self._regions.of(view, line) for view, line in uses if _is_old(view)
        )
        writes = (v for e in entries if isinstance(e, Operation) for v in e.written if _is_old(v))
        written = set(map(self._regions.of, writes))
        for region in regions:
            dtype, shape = region.dtype, region.shape
            value = self.source_of(region, region in written)
            if len(shape) == 1:  # so that a strided slice with a short last row is still a slice
                row = max(s for _, view, _ in region.owners for s in (1, *view.as_real.strides))
                value = value.pad_axis(0, 0, -(-shape[0] // row) * row) if row < shape[0] else value
            strides = tuple(math.prod(value.shape[a + 1 :]) for a in range(value.rank))
            whole = View(Buffer(0), value.shape, strides, 0, dtype)
            fake = self._fake_on(region, whole.span, whole, 0)
            self._tracer.storages.define_everywhere(fake, value)
            self._initial[region] = fake, value

    def play(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, Operation | Assumption):
                self._origins.origin = entry.origin
            try:
                self._play(entry)
            except Refusal:
                raise
            except Error as error:
                raise Refusal(error.message, self._origins.origin.line) from None
            except Exception as error:  # PyTorch's shape rules and decompositions raise many kinds
                name, cause = getattr(entry, "op", "A loop"), str(error).partition("\n")[0]
                message = f"{name} cannot be compiled ({cause}). Use it outside the function."
                raise Refusal(message, self._origins.origin.line) from error

    def _play(self, entry: Entry) -> None:
        if isinstance(entry, Operation):
            if entry.generator:
                self._draw(entry)
            else:
                self._operate(entry)
        elif isinstance(entry, Assumption):
            value = self.value_of(entry.view)
            differs = value.ne(self._tracer.value_of(entry.values))
            self.graph.doubts.append(differs.reduce("max", range(differs.rank)))
        elif isinstance(entry, Scan):
            self._scan(entry)
        else:
            self._save_or_rewind(entry)

    def _save_or_rewind(self, entry: Mark | Rewind) -> None:
        if isinstance(entry, Rewind):
            self._call_host(draws.RestoredState(self._saved_states[entry.mark]), [], [])
        elif entry.is_needed:
            self._call_host(self._saved_states.setdefault(entry, draws.SavedState(entry)), [], [])

    def _fakes_in(self, structure: Any) -> Any:
        if isinstance(structure, list):
            return [self._fakes_in(item) for item in structure]
        return self.fake(structure) if isinstance(structure, View) else structure

    def _operate(self, entry: Operation) -> None:
        kwargs = {key: self._fakes_in(x) for key, x in entry.kwargs.items()}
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
        assert entry.generator
        self.generators.add(entry.generator)
        if draws.needs_only_a_key(entry):
            key = _engine.Type(_engine.DType.i64, ())
            self.graph.use_key(*self._call_host(draws.DrawKey(entry.generator), [], [key]))
            self._operate(entry)
            return
        results = [view for view in entry.results if view]
        is_complex = any(view.dtype.is_complex for view in (*results, *entry.operands))
        if is_complex or any(view not in results for view in entry.written):
            raise Refusal(
                f"{entry.op} cannot be compiled. Use it outside the function.", entry.origin.line
            )
        operands = [
            self.value_of(x).permute(x.memory_order) for x in entry.operands if not x.is_empty
        ]
        types = [
            _engine.Type(engine_dtype(x.dtype), [x.shape[a] for a in x.memory_order])
            for x in results
        ]
        for view, value in zip(results, self._call_host(draws.Draw(entry), operands, types)):
            order = view.memory_order
            self.define(view, value.permute([order.index(a) for a in range(len(order))]))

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
                raise Refusal(
                    "An operator writes to an argument without saying so. Pass it a copy.", ""
                )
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
