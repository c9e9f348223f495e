"""Saves a session to a file, and reads what an export says of its executor."""

import os
from pathlib import Path
from typing import Any

import torch

from poptorch import optim
from poptorch._step.session import Session
from poptorch.options import Options
from tremula.core import archive
from tremula.core.store import Role
from tremula.errors import Error
from tremula.torch.state import export
from tremula.torch.state.encoding import decode, encode

FileName = str | os.PathLike[str]
_COUNTS = ("device_iterations", "gradient_accumulation", "replication_factor")


def path_of(filename: FileName) -> Path:
    return Path(filename, "model.poptorch") if os.path.isdir(filename) else Path(filename)


def _refuse(value: Any) -> Any:
    raise Error(
        f"An option holds a {type(value).__name__}, which cannot be saved. Use plain values."
    )


def save(
    filename: FileName,
    session: Session,
    options: Options,
    extras: dict[str, Any],
    export_model: bool,
    save_rng_state: bool,
) -> None:
    """`extras` has the module and the optimizer, which are pickled if the model is exported."""
    optimizer, program = extras["optimizer"], session.function.latest
    assert program
    description = {"training": optimizer is not None, "options": options._describe()}
    if len(set(session.optimizer_state.counters.values())) > 1:
        description["step_counters"] = session.optimizer_state.counters
    with archive.writing(path_of(filename)) as writer, optim._without_device_state(optimizer):
        writer.add_json("executor.json", encode(description, _refuse))
        export.write_program(
            writer,
            program.micro_batch,
            session.store,
            session.weights.tensors,
            extras if export_model else None,
            save_rng_state,
        )


def importPoptorchMetadataFromFile(filename: FileName) -> dict[str, Any]:
    """Whether the export trains, and its options."""
    with archive.reading(path_of(filename)) as reader:
        return decode(reader.read_json("executor.json"), _refuse)


def read_settings(reader: archive.Reader) -> tuple[bool, Options]:
    """Whether the export trains, and its options."""
    description = decode(reader.read_json("executor.json"), _refuse)
    return description["training"], Options._from_description(description["options"])


def read_counters(reader: archive.Reader) -> dict[str, str]:
    return decode(reader.read_json("executor.json"), _refuse).get("step_counters", {})


def read_executable(
    filename: FileName, trains: bool, own_options: Options
) -> tuple[tuple[Any, ...], dict[str, torch.Tensor]]:
    """The arguments and the random state of an export that fits these settings."""
    with archive.reading(path_of(filename)) as reader:
        stored = export.StoredProgram(reader, unpickle=False)
        training, options = read_settings(reader)
        arguments, random_state = stored.arguments(), stored.variables(Role.random)
    theirs, ours = options.toDict(), own_options.toDict()
    for name, saved, own in [
        ("training", training, trains),
        *((n, theirs[n], ours[n]) for n in _COUNTS),
    ]:
        if saved != own:
            raise Error(
                f"{filename} was exported with {name}={saved}, but this model has {own}. Make "
                "them equal."
            )
    return arguments, random_state
