"""A call that runs update by update, because its optimizer steps on the host."""

from collections.abc import Callable
from typing import Any

import torch

from poptorch._host_step import HostStep
from poptorch._optimizer_link import OptimizerLink
from poptorch._step import anchors, iterations
from poptorch._step.captures import Arguments
from poptorch._step.kept_gradients import KeptGradients
from poptorch._step.program import CompiledProgram
from poptorch._step.session import Session

Action = Callable[[Session, CompiledProgram, Arguments, list[torch.Tensor]], Any]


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
                    return iterations.joined(
                        self._results, self._anchored, program, session.settings
                    )

    def _update(
        self,
        session: Session,
        program: CompiledProgram,
        arguments: Arguments,
        tensors: list[torch.Tensor],
    ) -> tuple[Session, CompiledProgram]:
        tensors = iterations.inputs_of(tensors, len(self._results), session.settings.iterations)
        try:
            self._results.append(self._run(session, program, arguments, tensors))
        finally:
            self._link.host_has_changed()
        program, weights = session.function.latest or program, dict(session.weights.tensors)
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
