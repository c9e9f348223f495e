"""The part of an export that needs no Python: a whole call, and its tensors.

src/export reads it, and docs/exports.md describes it.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch

import tremula._engine as _engine
from tremula.core.archive import VARYING_SIZES_VERSION, Writer

DESCRIPTION, PROGRAM = "call.json", "call.txt"
_SHARD_BYTES = 256 << 20  # a shard is in memory twice while it is written


def write_tensors(writer: Writer, tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """Gives each one's member. They must be dense, and share no memory."""
    members: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    shards = size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            writer.add(f"tensors/{shards}.safetensors", safetensors.torch.save(shard))
            shard, shards, size = {}, shards + 1, 0
        shard[name], members[name] = tensor, f"tensors/{shards}.safetensors"
        size += tensor.nbytes
    writer.add(f"tensors/{shards}.safetensors", safetensors.torch.save(shard))
    return members


def distinct(names: Iterable[str]) -> list[str]:
    """A name that has come before gets a number."""
    counts: collections.Counter[str] = collections.Counter()
    result = []
    for name in names:
        counts[name] += 1
        result.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return result


def output_name(path: str) -> str:
    """`path` leads into the result. A key stands alone, and a position follows 'output'."""
    return path[1:] if path[1:2].isalpha() else f"output{path}"


def write_call(
    writer: Writer,
    program: _engine.Program,
    inputs: Sequence[str],
    outputs: Sequence[str],
    constants: Mapping[int, str] = {},
    settings: Mapping[str, Any] = {},
    recompute: bool = False,
) -> None:
    """`constants` has the stored tensor of each output that the program does not compute."""
    described = [{"name": name} for name in distinct(outputs)]
    for number, constant in constants.items():
        described[number]["constant"] = constant
    writer.add(PROGRAM, program.text(with_folders=False).encode())
    writer.add_json(
        DESCRIPTION,
        {
            "inputs": distinct(inputs),
            "outputs": described,
            "settings": settings,
            "recompute": recompute,
        },
    )


def write_varying_call(
    writer: Writer,
    programs: Sequence[_engine.Program],
    inputs: Sequence[str],
    outputs: Sequence[str],
    varying: Mapping[str, Any],
) -> None:
    """`varying` has the sizes, the shapes and each program's ranges."""
    writer.version = VARYING_SIZES_VERSION
    for number, program in enumerate(programs):
        writer.add(f"calls/{number}.txt", program.text(with_folders=False).encode())
    writer.add_json(
        DESCRIPTION,
        {
            "inputs": distinct(inputs),
            "outputs": [{"name": name} for name in distinct(outputs)],
            "settings": {},
            "recompute": False,
            "varying": varying,
        },
    )
