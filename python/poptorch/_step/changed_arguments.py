"""Objects among the arguments whose attributes `forward` sets, as it does those of a cache."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from poptorch._step.settings import RunSettings
from tremula.errors import located
from tremula.log import logger
from tremula.torch import structures


@dataclasses.dataclass
class WithChanges:
    """Stands for what `forward` returned. Exports pickle it."""

    returned: Any
    records: list[Any]  # all of the arguments'


def _contents(record: Any) -> tuple[Any, list[int]]:
    tensors: list[torch.Tensor] = []
    return structures.flatten(record, tensors), [id(x) for x in tensors]


class PassedArguments:
    """The copies that `forward` gets while it is captured."""

    def __init__(self, given: tuple[Any, ...], inputs: list[torch.Tensor]) -> None:
        self.arguments = structures.rebuild(given, iter(inputs))
        self._records = [(x, _contents(x)) for x in structures.records_of(self.arguments)]
        structures.flatten(self.arguments, [], None, mappings := list[Any]())
        self.mappings = [x for x in mappings if getattr(x, "__dict__", None)]

    def with_changes(self, returned: Any, settings: RunSettings) -> Any:
        changed = [x for x, before in self._records if _contents(x) != before]
        if changed and settings.micro_batches == 1:
            return WithChanges(returned, [x for x, _ in self._records])
        if changed:
            logger.warning(
                located(
                    f"`forward` changes the {type(changed[0]).__name__} that it is given, but each "
                    "micro-batch gets a copy, so yours stays as it was. Return what you need."
                )
            )
        return returned


def results(
    returned: Any,
    tensors: Iterator[torch.Tensor],
    arguments: tuple[Any, ...],
    numbers: dict[int, Any],
) -> Any:
    """Those of a call, whose arguments get their changes. `numbers` replace others, by id."""
    if type(returned) is not WithChanges:
        return structures.rebuild(returned, tensors, leaves=numbers)
    into = dict(zip(map(id, returned.records), structures.records_of(arguments)))
    return structures.rebuild(returned, tensors, into, numbers).returned
