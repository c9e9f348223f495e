"""A call that runs update by update, because its optimizer steps on the host."""

from collections.abc import Callable
from typing import Any

import torch

from poptorch._host_step import HostStep
from poptorch._optimizer_link import OptimizerLink
from poptorch._step import anchors
from poptorch._step.kept_gradients import KeptGradients
from poptorch._step.program import CompiledProgram
from poptorch._step.session import Arguments, Session
from tremula.errors import Error
from tremula.torch import structures

Action = Callable[[Session, CompiledProgram, Arguments, list[torch.Tensor]], Any]


def _combined(parts: list[torch.Tensor], mode: str, period: int) -> torch.Tensor:
    """What the engine's loop over device iterations makes of each one's output."""
    if mode == "Final":
        return parts[-1]
    if mode == "Sum":
        return torch.stack(parts).sum(0).to(parts[0].dtype)
    kept = parts[period - 1 :: period] if mode == "EveryN" else parts
    return kept[0] if len(kept) == 1 else torch.cat([torch.atleast_1d(x) for x in kept])


class StepwiseCall:
    """Each update first follows the host as a call does, since a hook may change anything."""

    def __init__(self, link: OptimizerLink, run: Action, update_host: Callable[[], object]) -> None:
        self._link, self._run, self._update_host = link, run, update_host
        self._results: list[Any] = []
        self._anchored: list[dict[str, torch.Tensor]] = []

    def __call__(self, with_program: Callable[[Action], Any]) -> Any:
        with self._link.staying_on_host():
            while True:
                session, program = with_program(self._update)
                if len(self._results) == session.settings.iterations:
                    return self._finish(session, program)

    def _update(
        self,
        session: Session,
        program: CompiledProgram,
        arguments: Arguments,
        tensors: list[torch.Tensor],
    ) -> tuple[Session, CompiledProgram]:
        if (count := session.settings.iterations) > 1:
            tensors = [x.detach().chunk(count)[len(self._results)] for x in tensors]
        try:
            self._results.append(self._run(session, program, arguments, tensors))
        finally:
            self._link.host_has_changed()
        weights = dict(session.weights.tensors)
        with torch.inference_mode(False):
            update = program.update
            gradients = (
                update.take(session.variables()) if isinstance(update, KeptGradients) else {}
            )
            if gradients is not None:
                self._step(session, gradients)
        anchored = dict(program.anchored)
        for anchor in session.settings.anchors:
            if anchor.name.startswith(anchors.UPDATED):
                name = anchors.resolve(anchor.name.removeprefix(anchors.UPDATED), list(weights))
                anchored[anchor.short_name] = torch.atleast_1d(weights[name].detach().clone())
        self._anchored.append(anchored)
        return session, program

    def _step(self, session: Session, gradients: dict[str, torch.Tensor]) -> None:
        self._update_host()

        def publish() -> None:
            session.weights.upload(gradients.keys() & session.weights.tensors.keys())

        shown = {weight: gradients.get(name) for name, weight in self._link.weights.items()}
        HostStep(self._link.optimizer, shown, session.settings.stochastic_rounding, publish).run()
        self._link.after_host_step()

    def _finish(self, session: Session, program: CompiledProgram) -> Any:
        settings = session.settings
        for anchor in settings.anchors:
            parts = [anchored[anchor.short_name] for anchored in self._anchored]
            program.anchored[anchor.short_name] = _combined(parts, anchor.outputs, anchor.period)
        if settings.iterations == 1:
            return self._results[0]
        outputs = [structures.tensors_of(result) for result in self._results]
        if len({tuple(x.shape for x in each) for each in outputs}) > 1:
            raise Error(
                "A step hook has changed the form of the model's results between two device "
                "iterations of one call. Use deviceIterations(1), or change it between calls."
            )
        combined = (
            _combined(parts, settings.outputs if constant is None else "Final", settings.period)
            for constant, *parts in zip(program.micro_batch.constant_outputs, *outputs)
        )
        return structures.rebuild(self._results[-1], combined)
