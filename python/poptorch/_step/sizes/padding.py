"""Carries a call's tensors into a padded program and out of it."""

import math

import torch

from poptorch._step.sizes.family import Member
from tremula.core.sizes.instances import PaddedTemplate, sizes_at
from tremula.core.sizes.varying import has_formulas
from tremula.errors import Error
from tremula.torch.dtypes import TORCH_DTYPES


class Padding:
    """Each micro-batch's elements lie at the start of a row that has room for the bounds."""

    def __init__(self, member: Member, graph: PaddedTemplate, micro_batches: int) -> None:
        self._member, self._count, self._bounds = member, micro_batches, graph.bounds
        self._work = member.family.work_at(graph.bounds)
        template, (symbols, constants, _) = member.family.template, member.instance

        kinds = graph.program.inputs
        self._inputs = [
            (place, kinds[place].shape[1:], graph.capacity(shape))
            for place, shape in enumerate(template.inputs)
            if has_formulas(shape)
        ]
        self._outputs = [
            (place, sizes_at(x.shape, symbols), graph.capacity(x.shape))
            for place, x in enumerate(template.results)
            if has_formulas(x.shape)
        ]
        kinds = kinds[len(template.inputs) :]
        self._further_inputs = [
            torch.tensor(values * micro_batches, dtype=TORCH_DTYPES[kind.dtype], device="cpu")
            for values, kind in zip([symbols, *((x,) for x in constants)], kinds, strict=True)
        ]

    def padded(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        self._member.note_call(self._bounds, self._work, self._count)
        inputs = [*inputs, *self._further_inputs]
        for place, inner, capacity in self._inputs:
            rows = inputs[place].view(self._count, -1)
            rows = torch.constant_pad_nd(rows, (0, capacity - rows.shape[1]))
            inputs[place] = rows.view(-1, *inner)
        return inputs

    def cut(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """It copies, since a view would keep the padding alive, and save it with the tensor."""
        for place, shape, capacity in self._outputs:
            rows = outputs[place].view(-1, capacity)[:, : math.prod(shape)]
            outputs[place] = rows.new_empty(len(rows) * shape[0], *shape[1:])
            outputs[place].view(rows.shape).copy_(rows)
        return outputs

    def explained(self, failure: Error) -> Error:
        return self._member.instance.explained(failure)
