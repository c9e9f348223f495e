"""A whole call as one executable of XLA's."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import tremula._engine as _engine
from tremula import ctrl_c
from tremula.core.arrays import numpy_dtype, view
from tremula.core.backend import Array, HostCalls, Tf32
from tremula.log import logger
from tremula.xla import compiler
from tremula.xla.state import XlaState

_HOST_FAILED = -1


def _explained(error: Any) -> Exception:
    first_line = str(error).partition("\n")[0]
    if error.error_code_string == "RESOURCE_EXHAUSTED":
        return _engine.UserError(
            f"The device is out of memory: {first_line} Use a smaller micro-batch, or "
            "TREMULA_DEVICE=cpu. The host's weights are as they were."
        )
    return _engine.UserError(f"XLA failed: {first_line} TREMULA_DEVICE=cpu does without it.")


class XlaExecutable:
    def __init__(
        self,
        program: _engine.Program,
        state: XlaState,
        replicas: int,
        inputs_are_batches: bool,
        tf32: Callable[[], Tf32] = Tf32,
        cache_directory: str = "",
    ) -> None:
        self._program, self._state, self._variables = program, state, program.variables
        self._tf32, self._cache_directory = tf32, cache_directory
        count = max(n for n in range(1, len(state.devices) + 1) if replicas % n == 0)
        devices = self._devices = state.devices[:count]
        logger.info(f"{replicas} replica(s) run on {count} device(s)")
        self._sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "replicas"), jax.P())
        self._call = _Call()
        self._compile(compiler.lowering_for(devices, inputs_are_batches, tf32()))
        for variable in self._variables:
            state.declare(variable)

    def _compile(self, lowering: compiler.Lowering) -> None:
        module = compiler.to_module(self._program, lowering)
        callbacks = [functools.partial(self._call.to_host, *c) for c in module.host_calls]
        try:
            self._loaded = compiler.load(
                module.text, self._devices, callbacks, self._cache_directory
            )
        except jax.errors.JaxRuntimeError as error:
            if "__cudnn$fmha" not in module.text:
                raise _explained(error) from error
            # Only cuDNN knows for which shapes it has a kernel on this GPU.
            logger.warning(f"Attention is compiled without cuDNN, after this error: {error}")
            return self._compile(lowering._replace(cudnn_attention=False))
        self._lowering, self._module = lowering, module
        self._written = [self._variables[number].name for number in module.written]

    @ctrl_c.postponed()  # or the variables that the call was given would be lost
    def run(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        host: HostCalls | None,
        poll: Callable[[], None] | None = None,
    ) -> None:
        """XLA cannot stop a call, so `poll` is never asked."""
        if (tf32 := self._tf32()) != self._lowering.tf32:
            self._compile(self._lowering._replace(tf32=tf32))
        self._call.host, self._call.error = host, None
        before = dict(self._state.arrays)  # what the host wrote survives a donation
        try:
            with jax.enable_x64():
                # These only start the transfers; the device waits for each as it needs it.
                arguments = jax.device_put([view(x) for x in inputs], self._sharding)
                arguments += [
                    self._state.placed(v.name, v.type, self._sharding) for v in self._variables
                ]
                parts = self._loaded.execute_sharded(
                    arguments
                ).disassemble_into_single_device_arrays()
                *results, code, culprit = parts
                wanted = [first for first, *_ in (code, culprit, *results[: len(outputs)])]
                for array in wanted:
                    array.copy_to_host_async()
                code, culprit, *values = map(np.asarray, wanted)
                for name, copies in zip(self._written, results[len(outputs) :]):
                    self._state.arrays[name] = jax.make_array_from_single_device_arrays(
                        copies[0].shape, self._sharding, copies
                    )
        except jax.errors.JaxRuntimeError as error:
            self._state.arrays = before
            raise _explained(error) from error
        if self._call.error:
            raise self._call.error
        if code:
            self._module.raise_failure(int(code), int(culprit))
        for output, value in zip(outputs, values):
            np.copyto(view(output), value)

    @property
    def compiled_text(self) -> str:
        return str(self._loaded.hlo_modules()[0].to_string())

    @property
    def kernels(self) -> int:
        kinds = "fusion", "custom-call", "dot", "convolution"
        return sum(map(self.compiled_text.count, (f" {kind}(" for kind in kinds)))

    @property
    def arena_bytes(self) -> int:
        return int(self._loaded.get_compiled_memory_stats().temp_size_in_bytes)


def _addresses(arrays: list[np.ndarray]) -> list[int]:
    return [x.ctypes.data for x in arrays]


class _Call:
    """The host's side of the call that is running."""

    host: HostCalls | None
    error: BaseException | None = None

    def to_host(
        self, function: int, types: list[_engine.Type], code: np.ndarray, *operands: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """An exception would make XLA drop the donated variables, so it waits here."""
        results = [np.zeros(kind.shape, numpy_dtype(kind.dtype)) for kind in types]
        if code == 0 and self.host:
            copies = [np.array(x, order="C") for x in operands]  # which the host may write to
            try:
                lent = self.host(function, _addresses(copies), _addresses(results))
                for result, address in zip(results, lent or ()):
                    ctypes.memmove(result.ctypes.data, address, result.nbytes)
            except BaseException as error:
                self.error, code = error, np.array(_HOST_FAILED, np.int64)
        return (code, *results)
