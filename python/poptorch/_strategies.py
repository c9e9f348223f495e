"""Execution strategies: which stage, and which IPU, each block belongs to."""

from collections.abc import Sequence

from poptorch._checks import expect
from poptorch.enums import AutoStage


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


class PipelinedExecution:
    """Takes an AutoStage, or the stages in order: each a Stage, a name or a list of names."""

    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        self._automatic: AutoStage | None = None if args else AutoStage.SameAsIpu
        self._stages: dict[str, tuple[int, Stage]] = {}
        for number, item in enumerate(args):
            if isinstance(item, AutoStage):
                expect(len(args) == 1, "Give either one AutoStage or the stages, not both.")
                self._automatic = item
                continue
            stage = (
                item
                if isinstance(item, Stage)
                else Stage(*(item if isinstance(item, list | tuple) else [item]))
            )  # type: ignore[list-item]
            for name in stage.blocks:
                expect(
                    name not in self._stages, f"Block '{name}' is in two stages. Keep it in one."
                )
                self._stages[name] = number, stage

    def stage(self, block_id: str) -> Stage:
        known = ", ".join(f"'{name}'" for name in self._stages)
        expect(
            block_id in self._stages,
            f"Block '{block_id}' is missing from the execution strategy, which has "
            f"{known or 'no named blocks'}. "
            "Add it to a poptorch.Stage.",
        )
        return self._stages[block_id][1]

    def _place(self, name: str, ipu_id: int | None, first_seen_as: int) -> tuple[int, int]:
        """The block's stage and IPU."""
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
        return number, number if ipu_id is None else ipu_id


class ShardedExecution(PipelinedExecution):
    """The stages run one after another."""
