"""From a program to a loaded executable of XLA's, through the disk cache."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import cache_key, compiler
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

import tremula._engine as _engine
from tremula.core.backend import Tf32
from tremula.log import logger

# For each device. A GPU needs larger batches than a CPU to be busy, and has the memory for them.
_FOLD_BUDGETS = {"cpu": 128 << 20, "gpu": 1 << 30}
# A cast must round, also if it is cast back at once.
_XLA_OPTIONS: dict[str, bool | str] = {"xla_allow_excess_precision": False}
if jax.__version__.startswith("0.10."):
    _XLA_OPTIONS["xla_cpu_use_fusion_emitters"] = False  # they crash on `and` of narrowed integers
    _XLA_OPTIONS["xla_gpu_enable_triton_gemm"] = False  # it fails on a factor that is a broadcast
# What may be in a CUDA graph. XLA leaves loops out by default, and a whole call is one. It also
# leaves out convolutions, since not all can be captured.
_GRAPHS = "xla_gpu_enable_command_buffer"
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
# With these, the host works out where each iteration's inputs lie, which a graph's loop cannot do.
_HOST_OFFSETS = "dynamic-slice-annotator,fusion-dynamic-memcpy-rewriter"


class Lowering(NamedTuple):
    platform: str
    devices: int
    inputs_are_batches: bool
    tf32: Tf32
    cudnn_attention: bool


def lowering_for(devices: list[Any], inputs_are_batches: bool, tf32: Tf32) -> Lowering:
    first = devices[0]
    # cuDNN's attention needs Ampere, and XLA cannot share a custom call among devices.
    fuses = first.platform == "gpu" and float(first.compute_capability) >= 8 and len(devices) == 1
    return Lowering(first.platform, len(devices), inputs_are_batches, tf32, fuses)


def to_module(program: _engine.Program, how: Lowering) -> _engine.StableHlo:
    return _engine.to_stablehlo(
        program,
        _FOLD_BUDGETS[how.platform] * how.devices,
        f"xla_ffi_python_{how.platform}_callback",
        how.devices,
        how.inputs_are_batches,
        *how.tf32,
        how.cudnn_attention,
    )


def compile_options(devices: list[Any]) -> Any:
    overrides = dict(_XLA_OPTIONS)
    if len(devices) == 1:
        graphs = {_GRAPHS: _IN_GRAPHS, "xla_disable_hlo_passes": _HOST_OFFSETS}
        overrides |= {k: x for k, x in graphs.items() if k not in os.environ.get("XLA_FLAGS", "")}
    options = compiler.get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([[device.id for device in devices]]),
        env_options_overrides=overrides,
    )
    options.executable_build_options.use_shardy_partitioner = True
    return options


def parse(text: str) -> Any:
    return ir.Module.parse(text, mlir.make_ir_context())


def load(text: str, devices: list[Any], callbacks: Sequence[Callable[..., Any]], cache: str) -> Any:
    parsed, options = parse(text), compile_options(devices)
    client, listed = devices[0].client, xla_client.DeviceList(tuple(devices))
    # JAX's key covers the module, the options, XLA_FLAGS, the versions and the kind of device.
    key = cache_key.get(parsed, np.array(devices), options, client), [x.id for x in devices]
    entry = _engine.CacheEntry("xla", repr(key).encode(), cache)
    if parts := entry.load():
        try:
            return client.deserialize_executable(parts[0], listed, options, callbacks)
        except jax.errors.JaxRuntimeError as error:
            logger.info(f"XLA cannot load its executable from the cache: {error}")
    loaded = client.compile_and_load(parsed, listed, options, callbacks)
    try:
        entry.store([loaded.serialize()])
    except jax.errors.JaxRuntimeError as error:
        logger.info(f"XLA cannot save its executable for the cache: {error}")
    return loaded
