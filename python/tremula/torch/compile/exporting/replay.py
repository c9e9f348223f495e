"""Plays a tape into a program that owns its variables."""

import torch

from tremula.core.store import Role
from tremula.core.values import Value
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import Mark, Operation, Region, Rewind, Tape, View
from tremula.torch.tape.replay import Replay

SEED, CALLS = "random/seed", "random/calls"


def writes_to_argument() -> Refusal:
    way_out = "Return the new value instead. If it is state, bind it with functools.partial."
    return Refusal(Kind.EFFECT, "It writes to an argument.", way_out, "")


def _from_memory_order(value: Value, view: View) -> Value:
    order = view.as_real.memory_order
    return value.permute([order.index(a) for a in range(len(order))])


class ExportReplay(Replay):
    """Its variables are the store's, with their axes in the user's order. It draws from a seed."""

    def __init__(self, tape: Tape, inputs: list[View], names: dict[int, str]) -> None:
        super().__init__(tape)
        self._names = names  # by the owner's place
        self._inputs = {
            tape.region_of(x): self.graph.input(x.as_real.dtype, x.as_real.shape) for x in inputs
        }
        self._numbers: dict[Region, int] = {}
        self._draws: dict[int, int] = {}
        self._draws_at: dict[Mark, int] = {}
        calls = self.graph.declare(CALLS, torch.int64, (), Role.random)
        seed = self.graph.declare(SEED, torch.int64, (), Role.random)
        count = Value(self.graph, self.graph.engine.read(calls))
        self._key = Value(self.graph, self.graph.engine.read(seed)).derive_key(count)
        self.graph.engine.write(calls, (count + 1).node)

    def name_of(self, region: Region) -> str:
        owner = region.whole_owner
        return (
            self._names[owner.place] if owner else f"{self._names[region.owners[0].place]}/memory"
        )

    def source_of(self, region: Region, is_written: bool) -> Value:
        if region in self._inputs:
            if is_written:
                raise writes_to_argument()
            return self._inputs[region]
        view = (owner := region.whole_owner) and owner.view.as_real
        shape = view.shape if view else region.shape
        self.variables.append(region)
        self._numbers[region] = self.graph.declare(self.name_of(region), region.dtype, shape)
        value = Value(self.graph, self.graph.engine.read(self._numbers[region]))
        return value.permute(view.memory_order) if view else value

    def _write(self, region: Region, value: Value) -> None:
        owner = region.whole_owner
        value = _from_memory_order(value, owner.view) if owner else value
        self.graph.engine.write(self._numbers[region], value.node)

    def _draw(self, entry: Operation) -> None:
        assert entry.generator is not None
        self._draws[entry.generator] = draws = self._draws.get(entry.generator, 0) + 1
        key = self._key
        for stream in list(self._draws).index(entry.generator), draws:
            key = key.derive_key(self.graph.full((), stream, torch.int64))
        self.graph.use_key(key)
        self._operate(entry)

    def _save_or_rewind(self, entry: Mark | Rewind) -> None:
        if isinstance(entry, Rewind):
            self._draws[entry.mark.generator] = self._draws_at[entry.mark]
        else:
            self._draws_at[entry] = self._draws.get(entry.generator, 0)
