"""One compiled program: a whole call, for one signature of arguments."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch

import tremula._engine as _engine
from tremula.errors import Error
from tremula.log import logger
from tremula.torch import structures
from tremula.torch.capture import MicroBatch
from tremula.torch.values import TORCH_DTYPES


def _as_error(error: Exception) -> Error:
    """The engine ends a message with the source line, if it has one."""
    message, _, line = str(error).partition(" (at ")
    return Error(message, line.removesuffix(")") or None)


class CompiledProgram:
    def __init__(
        self,
        micro_batch: MicroBatch,
        spec: _engine.StepSpec,
        state: _engine.State,
        progress: Callable[[str, float], None],
    ) -> None:
        self._micro_batch = micro_batch
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("The graph of one micro-batch:\n%s", micro_batch.program.text(False))
        interpret = os.environ.get("TREMULA_INTERPRET", "") not in ("", "0")
        try:
            step = _engine.build_step(micro_batch.program, spec)
            self.executable = _engine.Executable(step, state, interpret, progress)
        except _engine.UserError as error:
            raise _as_error(error) from None
        except _engine.InternalError as error:
            raise Error(f"The compiler failed, which is a bug in Tremula: {error}") from error
        except MemoryError:
            raise Error("The program does not fit in memory. Use a smaller micro-batch.") from None
        self._output_types = [(tuple(t.shape), TORCH_DTYPES[t.dtype]) for t in step.outputs]
        host_ops = micro_batch.host_ops
        self._call_host = (lambda n, *addresses: host_ops[n](*addresses)) if host_ops else None
        self.fallback_ops = sorted({str(host.op) for host in host_ops})

    def run(self, tensors: list[torch.Tensor]) -> Any:
        inputs = [x.detach() if x.requires_grad else x for x in tensors]
        inputs = [x.contiguous() if x.dim() else x.reshape(1) for x in inputs]
        outputs = [
            torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self._output_types
        ]
        try:
            self.executable.run(inputs, outputs, self._call_host)
        except _engine.UserError as error:
            raise _as_error(error) from None
        micro_batch = self._micro_batch
        computed = iter(outputs)
        returned = [
            next(computed) if x is None else x.clone() for x in micro_batch.constant_outputs
        ]
        for number, new in zip(micro_batch.written_inputs, computed):
            tensors[number].detach().copy_(new)
        return structures.rebuild(micro_batch.returned, iter(returned))
