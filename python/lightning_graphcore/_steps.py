"""One of a LightningModule's steps, as a compiled model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import poptorch
from lightning_graphcore import _deferred
from poptorch._step.context import declare_loss
from tremula.errors import Error
from tremula.torch import structures

STEP_NAMES = {
    "train": "training_step",
    "validate": "validation_step",
    "sanity_check": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


def micro_batches(options: poptorch.Options) -> int:
    """How many different ones a call takes."""
    return (
        options.device_iterations
        * options.Training.gradient_accumulation
        * options.replication_factor
        // options.input_group_size
    )


def divides(batch: Any, count: int) -> bool:
    tensors: list[torch.Tensor] = []
    structures.flatten(batch, tensors)
    return all((len(x) if x.dim() else 1) % count == 0 for x in tensors)


class _StepModule(torch.nn.Module):
    def __init__(self, module: Any, name: str) -> None:
        super().__init__()
        self.module, self._name = module, name

    def forward(self, arguments: tuple[Any, ...]) -> tuple[Any, list[_deferred.Call]]:
        with (
            _deferred.recording(self.module) as calls,
            self.module.trainer.precision_plugin.forward_context(),
        ):
            output = getattr(self.module, self._name)(*arguments)
        if self._name == "training_step":
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(loss, torch.Tensor):
                raise Error(
                    "On IPUs, training_step cannot skip a batch. Return the loss, or a dict with "
                    "the key 'loss'."
                )
            if loss.requires_grad:  # or it is only a report, and a marked loss is trained on
                declare_loss(loss)
        return output, calls


class Executors(Mapping[Any, poptorch.PoplarExecutor]):
    """By stage. Each is made when it is first used, since callbacks change the module till then."""

    def __init__(self, stages: list[Any], step_for: Callable[[str], "CompiledStep"]) -> None:
        self._stages, self._step_for = stages, step_for

    def __getitem__(self, stage: Any) -> poptorch.PoplarExecutor:
        if stage not in self:
            raise KeyError(stage)
        return self._step_for(STEP_NAMES[getattr(stage, "value", stage)]).executor

    def __contains__(self, stage: object) -> bool:
        return stage in self._stages

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)


class CompiledStep:
    def __init__(
        self,
        module: Any,
        name: str,
        options: poptorch.Options,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self.micro_batches = micro_batches(options)
        if options.defaultOutputMode():  # so that logs and metrics see every sample
            options = options.clone().outputMode(poptorch.OutputMode.All)
        self.executor = poptorch.PoplarExecutor(
            _StepModule(module, name), options, optimizer is not None, None, optimizer, module
        )
        self.executor._follows_host = True  # callbacks expect what they get on the CPU

    def arguments(self, batch: Any, *indices: int) -> tuple[Any, ...]:
        """The batch's index changes, so it is an input. The loader's is compiled in."""
        if isinstance(batch, Iterator):
            raise Error("On IPUs, a step cannot take dataloader_iter. Let it take a batch.")
        changing = [torch.full([self.micro_batches], index) for index in indices[:1]]
        return batch, *changing, *indices[1:]

    def __call__(self, batch: Any, *indices: int) -> Any:
        output, calls = self.executor(self.arguments(batch, *indices))
        if calls and self.executor.options.output_mode == poptorch.OutputMode.Sum:
            raise Error("A step's logs and metrics cannot use OutputMode.Sum. Leave the mode out.")
        return _deferred.replay(calls, output)
