"""A plug-in of pytest: each program that a test runs on XLA's CPU client is also compiled for an
H100, which needs no GPU. scripts/h100-check uses it."""

import functools
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

# The SXM model, from NVIDIA's data sheet.
TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  memory_bandwidth: 3350000000000  l2_cache_size: 52428800  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  cuda_compute_capability { major: 9  minor: 0 }
  driver_version: "13.0.0"
}
platform_name: "CUDA"
dnn_version_info { major: 9  minor: 12 }
runtime_version { major: 13  minor: 0 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# XLA builds these functions from approximate quotients and roots of its own.
APPROXIMATED = r'"(chlo\.\w+|stablehlo\.(tanh?|atan2|exponential_minus_one|log_plus_one|power))"'


@functools.cache
def gpus(count):
    from jax.experimental import topologies

    return topologies.get_topology_desc(
        platform="cuda", target_config=TARGET, topology=f"1x1x{count}"
    ).devices


class Compiled(NamedTuple):
    module: object  # what XLA was given
    text: str  # the optimized HLO
    kernels: str  # as LLVM's IR and as PTX
    launches: str  # XLA's thunks
    temporary_bytes: int


def compiled(program, lowering):
    from jaxlib import xla_client

    from tremula.xla import compiler

    devices = gpus(lowering.devices)
    lowering = compiler.lowering_for(devices, lowering.inputs_are_batches, lowering.tf32)
    module, options = compiler.to_module(program, lowering), compiler.compile_options(devices)
    with tempfile.TemporaryDirectory() as folder:

        def dumped(*endings):
            return "".join(
                x.read_text() for x in Path(folder).iterdir() if x.name.endswith(endings)
            )

        options.executable_build_options.debug_options.xla_dump_to = folder
        listed = xla_client.DeviceList(tuple(devices))
        executable = devices[0].client.compile(compiler.parse(module.text), listed, options)
        return Compiled(
            module,
            executable.hlo_modules()[0].to_string(),
            dumped(".ir-with-opt.ll", ".ptx"),
            dumped("after_thunk_passes.txt"),
            executable.get_compiled_memory_stats().temp_size_in_bytes,
        )


def check(module, text, kernels):
    header, *lines = text.splitlines()
    assert len(re.findall(r"(may|must)-alias", header)) == len(module.written), header
    kinds = {"dot_general": r" dot\(|__cublas", "convolution": r"__cudnn\$conv"}
    for given, made in kinds.items():
        if not re.search(rf'stablehlo\.{given}".*precision DEFAULT', module.text):
            for line in lines:
                if re.search(rf"= \(?f32.*({made})", line):
                    assert "highest" in line.lower(), line
    assert ".entry" in kernels or " fusion(" not in text, "XLA wrote no PTX"
    # CUDA's fmod is exact, and LLVM's own remainder is not.
    assert not re.findall(r"= frem .*", kernels)
    if not re.search(APPROXIMATED, module.text):
        assert not re.findall(r"div\.full[.\w]*|sqrt\.approx[.\w]*\.f32", kernels)


@pytest.fixture(autouse=True)
def _also_for_an_h100(monkeypatch):
    from tremula.xla import compiler

    to_module, lowered = compiler.to_module, []

    def noting(program, lowering):
        module = to_module(program, lowering)
        if lowering.platform == "cpu":
            lowered.append((program, lowering))
        return module

    monkeypatch.setattr(compiler, "to_module", noting)
    yield
    for program, lowering in lowered:
        check(*compiled(program, lowering)[:3])
