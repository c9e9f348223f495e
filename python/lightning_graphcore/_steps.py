"""One of a LightningModule's steps, as a compiled model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

import poptorch
from lightning_graphcore import _counters, _deferred
from poptorch._step.context import changing_number, declare_loss, is_capturing
from poptorch._step.host.trees import Followed
from poptorch._step.ipu_device import IPU
from poptorch._step.places import Place
from tremula.errors import Error, strict
from tremula.torch import structures
from tremula.torch.reads.sources import Attribute, Variable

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


def _reporting_an_ipu(module: Any) -> Any:
    """So that `self.device` equals its tensors' device."""
    kind = next(kind for kind in reversed(type(module).__mro__) if "device" in vars(kind))
    own = vars(kind)["device"].fget
    return mock.patch.object(kind, "device", property(lambda x: IPU if is_capturing() else own(x)))


class _BatchIndex:
    """A number, as on the CPU. An IPU passed a tensor, which a step gets if it needs one."""

    def __init__(self) -> None:
        self.value, self.is_tensor, self.may_be_misused = 0, strict(), False

    def number(self) -> Any:
        return changing_number(lambda: self.value)


class _StepModule(torch.nn.Module):
    def __init__(self, module: Any, name: str, index: _BatchIndex) -> None:
        super().__init__()
        self.module, self._name, self._index = module, name, index

    def _expected_changes(self) -> Followed:
        """The counters, and the module's lists in which steps collect their outputs."""
        attributes = vars(self.module)
        lists = [
            Place(attributes, name, Attribute(Variable("module"), name))
            for name, value in attributes.items()
            if type(value) is list and (not value or structures.tensors_of(value[-1]))
        ]
        places = {place.key: place for place in lists}
        return Followed(places=places, logs={(key,) for key in places}, asks_front_end=True)

    def _step(self, batch: Any, *indices: Any) -> Any:
        step = getattr(self.module, self._name)
        if not indices or indices[0] is not None:
            return step(batch, *indices)
        try:
            return step(batch, self._index.number(), *indices[1:])
        except (AttributeError, TypeError):
            self._index.may_be_misused = True
            raise

    def forward(self, arguments: tuple[Any, ...]) -> tuple[Any, list[_deferred.Call]]:
        with (
            _counters.as_data(self.module.trainer),
            _reporting_an_ipu(self.module),
            _deferred.recording(self.module) as calls,
            self.module.trainer.precision_plugin.forward_context(),
        ):
            output = self._step(*arguments)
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
        self._index = _BatchIndex()
        step = _StepModule(module, name, self._index)
        self.executor = poptorch.PoplarExecutor(
            step, options, optimizer is not None, None, optimizer, module
        )
        self.executor._follows_host = True  # callbacks expect what they get on the CPU

    def _arguments(self, batch: Any, indices: tuple[int, ...]) -> tuple[Any, ...]:
        """The batch's index changes, so it is data. The loader's is compiled in."""
        if isinstance(batch, Iterator):
            raise Error("On IPUs, a step cannot take dataloader_iter. Let it take a batch.")
        if not indices:
            return (batch,)
        self._index.value = indices[0]
        tensor = torch.full([self.micro_batches], indices[0]) if self._index.is_tensor else None
        return batch, tensor, *indices[1:]

    def _apply(self, action: Callable[..., Any], batch: Any, indices: tuple[int, ...]) -> Any:
        try:
            return action(self._arguments(batch, indices))
        except (AttributeError, TypeError):
            if self._index.is_tensor or not self._index.may_be_misused:
                raise
            self._index.is_tensor = True  # the capture has failed, so nothing has run
            return action(self._arguments(batch, indices))

    def compile(self, batch: Any, *indices: int) -> None:
        self._apply(self.executor.compile, batch, indices)

    def __call__(self, batch: Any, *indices: int) -> Any:
        attributes = vars(self.executor.model).values()
        lengths = [(items, len(items)) for items in attributes if type(items) is list]
        output, calls = self._apply(self.executor, batch, indices)
        if calls and self.executor.options.output_mode == poptorch.OutputMode.Sum:
            raise Error("A step's logs and metrics cannot use OutputMode.Sum. Leave the mode out.")
        return _deferred.replay(calls, output, lengths)
