"""Turns a tape's operations into IR, one at a time.

The tape has each result's type and shape, so a lowering needs no fake tensor and no shape rule.
Only the other operators go to a tracer, which is made late since its imports take seconds.
"""

import functools
from typing import Any

import torch

from tremula.core.values import Graph, Value
from tremula.torch import private
from tremula.torch.capture import ops
from tremula.torch.capture.active import active
from tremula.torch.capture.origins import Origin, Origins
from tremula.torch.capture.tracer import Tracer
from tremula.torch.private import pytree
from tremula.torch.tape.entries import GeneratorArgument, Operation, View, views_in
from tremula.torch.tape.memory import Memory


class RecordedOrigins(Origins):
    def __init__(self) -> None:
        super().__init__({}, lambda: (0, 0))
        self.origin = Origin("", "", 0, 0)

    def current(self) -> Origin:
        return self.origin


def _as_arguments(convert: Any, structure: Any) -> Any:
    if type(structure) is View:
        return convert(structure)
    if type(structure) is tuple:
        return [_as_arguments(convert, item) for item in structure]
    return None if type(structure) is GeneratorArgument else structure  # a draw has its own key


def _may_depend_on_data(entry: Operation) -> bool:
    """Whether other data could give its results other shapes than the tape's."""
    if entry.op.overloadpacket.__name__ in ("index", "_unsafe_index"):
        return any(x.dtype in (torch.bool, torch.uint8) for x in views_in(entry.args[1]))
    return torch.Tag.dynamic_output_shape in entry.op.tags


class Operations:
    def __init__(self, graph: Graph, memory: Memory, origins: Origins) -> None:
        self.host_functions: list[Any] = []
        self._graph, self._memory, self._origins = graph, memory, origins
        self._fakes: dict[View, torch.Tensor] = {}

    @functools.cached_property
    def tracer(self) -> Tracer:
        tracer = Tracer(self._graph, self._origins, False, self._memory.storages)
        tracer.checks_preconditions, tracer.host_ops = True, self.host_functions
        return tracer

    @property
    def looks_at_data(self) -> int:
        return self.tracer.looks_at_data if "tracer" in vars(self) else 0

    def fakes_in(self, structure: Any) -> Any:
        return _as_arguments(self._fake, structure)

    def _fake(self, view: View) -> torch.Tensor:
        if view not in self._fakes:
            meta, mode = self._memory.meta_tensor(view), self.tracer.fake_mode
            self._fakes[view] = private.FakeTensor(mode, meta, torch.device("cpu"))
        return self._fakes[view]

    def add(self, entry: Operation) -> None:
        if not self._lower(entry):
            self._trace(entry)

    def _read(self, view: View) -> Value | None:
        return None if view.is_empty else self._memory.read(view)

    def _assign(self, view: View, value: Value | None) -> None:
        self._memory.write(view, ops.fitted(self._graph, value, view))

    def _lower(self, entry: Operation) -> bool:
        """False if the operator needs the tracer."""
        op = entry.op
        outputs: Any = entry.results if private.schema(op).returns else entry.written
        if (lowering := ops.find_recorded_lowering(op)) and self._run(lowering, entry, outputs):
            return True
        lowering, results = ops.find_lowering(op), views_in(outputs)
        if _may_depend_on_data(entry):
            return False
        if results and all(view.is_empty for view in (*results, *entry.written)):
            return ops.find_precondition(op) is None
        return lowering is not None and self._run(lowering, entry, outputs)

    def _run(self, lowering: ops.Lowering, entry: Operation, outputs: Any) -> bool:
        op, operands = entry.op, entry.operands
        has_complex = any(view.dtype.is_complex for view in operands + views_in(outputs))
        if has_complex and not lowering.takes_complex:
            return False
        if not lowering.takes_empty and any(view.is_empty for view in operands):
            return False
        call = ops.Call(self._graph, op, entry.args, dict(entry.kwargs), outputs, self._assign)

        def run(function: Any) -> Any:
            args = _as_arguments(self._read, entry.args)
            options = {name: _as_arguments(self._read, x) for name, x in call.options.items()}
            return function(call, *args, **options)

        if (precondition := ops.find_precondition(op)) and not has_complex:
            run(precondition)
        values = run(lowering.function)
        if values is NotImplemented:
            return False
        for view, value in zip(outputs, [values] if isinstance(values, Value) else values):
            if view is not None and not view.is_empty:
                self._assign(view, value)
        return True

    def _trace(self, entry: Operation) -> None:
        kwargs = {key: self.fakes_in(x) for key, x in entry.kwargs}
        with active.set(self.tracer):  # or a decomposition's loop would be unrolled
            results = self.tracer.dispatch(entry.op, self.fakes_in(entry.args), kwargs)
        parts = [results] if isinstance(results, torch.Tensor) else pytree.tree_leaves(results)
        for view, fake in zip(entry.results, parts):
            if view is None or fake is None or view.is_empty or view in entry.written:
                continue
            if fake.shape == view.shape:  # else it is scratch, whose use would be refused
                value = self.tracer.value_of(fake)
                self._memory.write(view, value if view.dtype.is_complex else value.to(view.dtype))
