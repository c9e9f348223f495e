"""The update of an optimizer that the engine lacks, recorded from that optimizer's own `step()`."""

import collections
import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from poptorch._step.moments import state_variable
from poptorch._step.settings import TracedOptimizer
from tremula.core.store import Role
from tremula.core.values import Value
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.compile.recording import Recording
from tremula.torch.compile.summary import sum_up
from tremula.torch.effects.conditions import Conditions
from tremula.torch.obstacles import Refusal
from tremula.torch.reads.sources import Attribute, Item, Source, chain
from tremula.torch.state.module_copy import variable_name
from tremula.torch.tape.entries import Assumption, Entry, Owner, Region, View
from tremula.torch.tape.regions import Regions
from tremula.torch.tape.replay import Replay

States = dict[str, dict[str, Any]]  # by the weight's name


class _FirstValues(dict[str, Any]):
    """A weight's state, which remembers what each entry started as."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.first = copy.deepcopy(dict(self))

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.first:
            self.first[key] = copy.deepcopy(value)
        super().__setitem__(key, value)


class _Twin:
    """The optimizer on copies of the weights, with made-up gradients."""

    def __init__(
        self, source: TracedOptimizer, weights: dict[str, torch.Tensor], states: States
    ) -> None:
        self.optimizer = private.bare_copy(source.optimizer)
        self.weights, noise = {}, torch.Generator().manual_seed(0)
        for name, weight in weights.items():
            own = self.weights[name] = weight.detach().clone(memory_format=torch.contiguous_format)
            own.grad = torch.randn(own.shape, generator=noise).to(own.dtype)
        self.optimizer.param_groups = [
            group | {"params": [self.weights[n] for n in names if n in weights]}
            for group, names in zip(source.groups, source.members)
        ]
        self.optimizer.state = collections.defaultdict(dict)
        self.optimizer.state.update({self.weights[name]: state for name, state in states.items()})

    def step(self) -> None:
        with private.branch_free(self.optimizer):
            self.optimizer.step()


def _starting_states(source: TracedOptimizer, weights: dict[str, torch.Tensor]) -> States | None:
    """Those from which an ordinary step does what the first one does, if there are any."""
    given = {name: copy.deepcopy(source.optimizer.state.get(w, {})) for name, w in weights.items()}
    states = {name: _FirstValues(state) for name, state in given.items()}
    (lazy := _Twin(source, weights, dict(states))).step()
    firsts = {name: state.first for name, state in states.items()}
    for start in (firsts, private.pytree.tree_map_only(torch.Tensor, torch.zeros_like, firsts)):
        (twin := _Twin(source, weights, copy.deepcopy(start))).step()
        if all(a.allclose(lazy.weights[n], equal_nan=True) for n, a in twin.weights.items()):
            return start
    return None


class _UpdateReplay(Replay):
    """Its inputs are the gradients, and its variables are the store's."""

    def __init__(
        self,
        regions: Regions,
        entries: Sequence[Entry],
        gradients: Sequence[View],
        names: dict[View, tuple[str, Role]],
    ) -> None:
        super().__init__(regions.tape(entries))

        def region_of(view: View) -> Region:
            return self.tape.region_of(regions.resolve(view))

        self._gradients = {region_of(x): self.graph.input(x.dtype, x.shape) for x in gradients}
        self._names = {region_of(view): name for view, name in names.items()}
        self.scratch = set(self._gradients)

    def source_of(self, region: Region, is_written: bool) -> Value:
        if region in self._gradients:
            return self._gradients[region]
        if region not in self._names:
            raise Error("It uses a tensor that is in no weight's state.")
        name, role = self._names[region]
        self.variables.append(region)
        return Value(
            self.graph,
            self.graph.engine.read(self.graph.declare(name, region.dtype, region.shape, role)),
        )


def _keys_in_groups(source: Source) -> tuple[Any, ...] | None:
    """Those that lead to it from an optimizer's `param_groups`, if it lies in them."""
    links = list(chain(source))
    items = list(itertools.takewhile(lambda link: isinstance(link, Item), links))
    base = links[len(items)]
    is_in_groups = isinstance(base, Attribute) and base.name == "param_groups"
    return tuple(x.key for x in reversed(items) if isinstance(x, Item)) if is_in_groups else None


@contextlib.contextmanager
def _explaining(source: TracedOptimizer) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        raise Error(
            f"A training model cannot run {type(source.optimizer).__name__}. "
            f"{getattr(error, 'message', error)} Use another optimizer, or tremula.compile."
        ) from error


class TracedUpdate:
    """`program` is for OptimizerSpec's `traced`, and `states` has its variables' first values."""

    def __init__(
        self, source: TracedOptimizer, weights: dict[str, torch.Tensor], prefix: str
    ) -> None:
        """`weights` have gradients, in this order. Its settings' names start with `prefix`."""
        self._prefix = prefix
        with _explaining(source), torch.inference_mode(False):
            states = _starting_states(source, weights)
            if states is None:
                raise Error("Its first step is of another form than the others.")
            self.states = {
                state_variable(key, name): value
                for name, state in states.items()
                for key, value in state.items()
                if torch.is_tensor(value)
            }
            self._record(_Twin(source, weights, copy.deepcopy(states)))

    def _record(self, twin: _Twin) -> None:
        recording, outcomes = Recording(), []
        with private.branch_free(twin.optimizer):
            recording.call(
                twin.optimizer.step, (), {}, lambda x: outcomes.append(sum_up(recording, x))
            )
        tape, view_of = recording.recorder.entries, recording.recorder.view_of
        if recording.obstacles.first:
            raise Refusal(*recording.obstacles.first)
        if outcomes[0].changes or any(isinstance(entry, Assumption) for entry in tape):
            raise Error("Its step branches on the data, or keeps state outside its tensors.")
        self._conditions, sources = Conditions(recording.numbers), recording.snapshot.nodes.sources
        self._keys = {
            x.node: _keys_in_groups(sources[x.node]) for x in recording.numbers.sources if x.node
        }
        self._recorded = {x.node: x.value for x in recording.numbers.sources}
        names = {
            view_of(x): (f"{self._prefix}{k}", Role.setting)
            for k, x in enumerate(self._conditions.tensors)
        }
        for name, weight in twin.weights.items():
            names[view_of(weight)] = variable_name(name), Role.model
            for key, value in twin.optimizer.state.get(weight, {}).items():
                if torch.is_tensor(value):
                    names[view_of(value)] = state_variable(key, name), Role.optimizer
        gradients = [view_of(w.grad) for w in twin.weights.values() if w.grad is not None]
        others = [held.view for held in recording.snapshot.tensors]
        replay = _UpdateReplay(
            Regions(
                list(itertools.starmap(Owner, enumerate([*names, *gradients, *others]))),
                recording.buffers,
            ),
            tape,
            gradients,
            names,
        )
        with torch.no_grad():
            replay.bind()
            replay.play(replay.tape.entries)
            replay.commit()
        if replay.host_functions:
            raise Error(f"Its step uses {replay.host_functions[0].name}, which is not native.")
        self.program = replay.finish([])

    def settings(self, source: TracedOptimizer) -> dict[str, torch.Tensor] | None:
        """Its variables' values for these groups, or None if they need another program."""
        objects: Any = dict(self._recorded)
        groups: Any = source.groups
        for node, keys in self._keys.items():
            if keys:
                with contextlib.suppress(LookupError):  # a setting that only the twin was given
                    objects[node] = functools.reduce(operator.getitem, keys, groups)
        if not self._conditions.hold(objects):
            return None
        return {f"{self._prefix}{k}": x for k, x in enumerate(self._conditions.tensors)}
