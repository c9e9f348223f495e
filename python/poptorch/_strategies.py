"""Execution strategies: which stage or phase, and which IPU, each block belongs to."""

from collections.abc import Sequence
from typing import Any, TypeVar

from poptorch._checks import expect
from poptorch.enums import AutoStage, Liveness
from tremula.errors import Error, strict

BlockId = str
Phased = TypeVar("Phased", bound="_PhasedExecution")


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        expect(
            all(isinstance(name, str) for name in block_ids),
            f"A Stage takes names of blocks, not {block_ids!r}.",
        )
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        return self._blocks

    def ipu(self, ipu: int) -> "Stage":
        expect(isinstance(ipu, int) and ipu >= 0, f"An IPU is numbered from 0, not {ipu!r}.")
        self._ipu = ipu
        return self


class Phase:
    """Stages that may run at the same time; or the names of one stage's blocks."""

    def __init__(self, *arg: Any) -> None:
        items = arg[0] if len(arg) == 1 and isinstance(arg[0], list | tuple) else arg
        self.stages: list[Stage] = (
            list(items) if all(isinstance(x, Stage) for x in items) else [Stage(*items)]
        )

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> "Phase":
        expect(
            len(ipus) == len(self.stages),
            f"This phase has {len(self.stages)} stages, but got {len(ipus)} IPUs.",
        )
        for stage, ipu in zip(self.stages, ipus):
            stage.ipu(ipu)
        return self


class Strategy:
    _mode: int  # PopTorch's number for it

    def __init__(self) -> None:
        self._automatic: AutoStage | None = None
        self._stages: dict[str, tuple[int, Stage]] = {}

    def _add(self, number: int, stage: Stage) -> None:
        for name in stage.blocks:
            expect(name not in self._stages, f"Block '{name}' is in two stages. Keep it in one.")
            self._stages[name] = number, stage

    def stage(self, block_id: str) -> Stage:
        known = ", ".join(f"'{name}'" for name in self._stages)
        expect(
            block_id in self._stages,
            f"Block '{block_id}' is missing from the execution strategy, which has "
            f"{known or 'no named blocks'}. Add it to a poptorch.Stage.",
        )
        return self._stages[block_id][1]

    def backendOptions(self) -> dict[str, Any]:
        return {"execution_mode": self._mode}

    def onStartTracing(self) -> None:
        """Called before `forward` is captured."""

    def onEndTracing(self) -> None:
        """Called after `forward` was captured."""

    def _place(self, name: str, ipu_id: int | None, first_seen_as: int) -> tuple[int, int]:
        """The block's stage or phase, and its IPU."""
        if self._automatic is AutoStage.SameAsIpu:
            expect(
                ipu_id is not None,
                f"Block '{name}' has no ipu_id. Give it one, or name the stages in "
                "opts.setExecutionStrategy().",
            )
            return ipu_id or 0, ipu_id or 0
        number = first_seen_as + 1
        if self._automatic is None:
            stage = self.stage(name)
            number, ipu_id = self._stages[name][0], ipu_id if stage._ipu is None else stage._ipu
        return number, self._default_ipu(name, number) if ipu_id is None else ipu_id

    def _default_ipu(self, name: str, number: int) -> int:
        return number

    def _describe(self) -> dict[str, Any]:
        """For `strategy_from`."""
        groups: dict[int, dict[int, Any]] = {}
        for number, stage in self._stages.values():
            groups.setdefault(number, {})[id(stage)] = stage.blocks, stage._ipu
        return {
            "kind": next(name for name, kind in _KINDS.items() if isinstance(self, kind)),
            "automatic": self._automatic,
            "stages": [list(group.values()) for group in groups.values()],
            "liveness": getattr(self, "_liveness", None),
        }


class PipelinedExecution(Strategy):
    """Takes an AutoStage, or the stages in order: each a Stage, a name or a list of names."""

    _mode = 0

    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        super().__init__()
        self._automatic = None if args else AutoStage.SameAsIpu
        for number, item in enumerate(args):
            if isinstance(item, AutoStage):
                expect(len(args) == 1, "Give either one AutoStage or the stages, not both.")
                self._automatic = item
            else:
                names: Any = item if isinstance(item, list | tuple) else [item]
                self._add(number, item if isinstance(item, Stage) else Stage(*names))


class ShardedExecution(PipelinedExecution):
    """The stages run one after another."""

    _mode = 1


class _PhasedExecution(Strategy):
    """The phases run one after another, and their weights wait in streaming memory."""

    _mode = 2

    def __init__(self, *phases: Phase | Sequence[Stage] | Sequence[str]) -> None:
        super().__init__()
        expect(phases, "A phased strategy needs at least one phase.")
        self._phases = [phase if isinstance(phase, Phase) else Phase(phase) for phase in phases]
        self._liveness = Liveness.AlwaysLive
        self._separate_backward_phase = False
        for number, phase in enumerate(self._phases):
            for stage in phase.stages:
                self._add(number, stage)

    def phase(self, phase: int) -> Phase:
        expect(
            phase in range(len(self._phases)),
            f"There is no phase {phase!r} among {len(self._phases)}.",
        )
        return self._phases[phase]

    def useSeparateBackwardPhase(self: Phased, use: bool = True) -> Phased:
        self._separate_backward_phase = use
        return self

    def _default_ipu(self, name: str, number: int) -> int:
        return self._phases[number].stages.index(self.stage(name))

    def backendOptions(self) -> dict[str, Any]:
        return super().backendOptions() | {
            "separate_backward_phase": self._separate_backward_phase,
            "serial_phases_execution": isinstance(self, SerialPhasedExecution),
            "tensors_liveness": int(self._liveness),
        }


class SerialPhasedExecution(_PhasedExecution):
    def setTensorsLiveness(self, liveness: Liveness) -> "SerialPhasedExecution":
        """Any but AlwaysLive lets activations wait for the backward pass in streaming memory."""
        expect(isinstance(liveness, Liveness), f"Use a poptorch.Liveness, not {liveness!r}.")
        self._liveness = liveness
        return self


class ParallelPhasedExecution(_PhasedExecution):
    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> "ParallelPhasedExecution":
        self._liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

    def _default_ipu(self, name: str, number: int) -> int:
        return 2 * super()._default_ipu(name, number) + number % 2

    def _place(self, name: str, ipu_id: int | None, first_seen_as: int) -> tuple[int, int]:
        phase, ipu = super()._place(name, ipu_id, first_seen_as)
        if strict() and (phase - ipu) % 2:
            raise Error(
                f"Block '{name}' is in phase {phase} on IPU {ipu}, but on IPUs even phases need "
                "even "
                "ones, and odd phases odd ones. Move it, or unset TREMULA_STRICT."
            )
        return phase, ipu


_KINDS: dict[str, Any] = {
    "sharded": ShardedExecution,
    "pipelined": PipelinedExecution,
    "serial phased": SerialPhasedExecution,
    "parallel phased": ParallelPhasedExecution,
}


def strategy_from(description: dict[str, Any]) -> Strategy:
    kind = _KINDS[description["kind"]]
    groups = [
        [Stage(*blocks) if ipu is None else Stage(*blocks).ipu(ipu) for blocks, ipu in group]
        for group in description["stages"]
    ]
    if description["automatic"] is not None:
        return kind(AutoStage(description["automatic"]))
    if description["liveness"] is None:
        return kind(*(group[0] for group in groups))
    strategy = kind(*groups)
    strategy._liveness = Liveness(description["liveness"])
    return strategy
