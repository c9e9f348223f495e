"""Saves a session to a file, and reads what an export says of its executor."""

import os
from pathlib import Path
from typing import Any

import torch

import tremula._engine as _engine
from poptorch import optim
from poptorch._optimizer_bridge import is_traced
from poptorch._step.kept_gradients import KeptGradients
from poptorch._step.session import Session
from poptorch.options import Options
from tremula.core import archive
from tremula.core.store import Role
from tremula.errors import Error
from tremula.torch import structures
from tremula.torch.state import call, export
from tremula.torch.state.encoding import decode, encode

FileName = str | os.PathLike[str]
_COUNTS = ("device_iterations", "gradient_accumulation", "replication_factor")


def path_of(filename: FileName) -> Path:
    return Path(filename, "model.poptorch") if os.path.isdir(filename) else Path(filename)


def _refuse(value: Any) -> Any:
    raise Error(
        f"An option holds a {type(value).__name__}, which cannot be saved. Use plain values."
    )


def _learning_rates(session: Session, optimizer: Any) -> dict[str, Any]:
    """A traced optimizer has none that can be set alone: other numbers may follow from them."""
    if optimizer is None or is_traced(optimizer):
        return {}
    element, variables = _engine.HYPER_NAMES.index("lr"), session.variables()
    return {
        f"lr/{group}": {
            "variable": f"hyper/{group}",
            "element": element,
            "exported": variables.read(f"hyper/{group}")[element].item(),
        }
        for group in range(len(optimizer.param_groups))
        if f"hyper/{group}" in variables.held
    }


def _write_call(writer: archive.Writer, session: Session, names: list[str], optimizer: Any) -> None:
    program = session.function.latest
    assert program
    micro_batch = program.micro_batch
    arguments = zip(micro_batch.arguments, names)
    inputs = [name for x, path in arguments for name, _ in structures.named_leaves(x, path)]
    outputs = [call.output_name(p) for p, _ in structures.named_leaves(micro_batch.returned, "")]
    outputs += [f"{inputs[number]}.new" for number in micro_batch.written_inputs]
    outputs += [*micro_batch.anchored, *dict(micro_batch.watched)]
    constants = {
        number: export.constant_name(number)
        for number, x in enumerate(micro_batch.constant_outputs)
        if x is not None
    }
    settings, recompute = _learning_rates(session, optimizer), session.settings.recompute
    call.write_call(writer, program.step, inputs, outputs, constants, settings, recompute)


def follow_learning_rates(
    reader: archive.Reader, stored: export.StoredProgram, optimizer: Any
) -> None:
    """Gives the optimizer those that were set while the export ran without it."""
    settings = reader.read_json(call.DESCRIPTION)["settings"] if reader.version > 1 else {}
    vectors = stored.variables(Role.setting)
    for name, setting in settings.items():
        rate = vectors[setting["variable"]][setting["element"]].item()
        if rate != setting["exported"]:
            optimizer.param_groups[int(name.removeprefix("lr/"))]["lr"] = rate


def _read_back(reader: archive.Reader) -> None:
    """Pickle writes objects that it cannot make again, so only a trial shows that a file opens."""
    read_settings(reader)
    has_model = export.PICKLE in reader
    with torch.random.fork_rng(devices=()):  # unpickling may run a layer's constructor
        stored = export.StoredProgram(reader, unpickle=has_model)
    if has_model:
        stored.micro_batch()
    else:
        stored.arguments()


def save(
    filename: FileName,
    session: Session,
    options: Options,
    names: list[str],
    extras: dict[str, Any],
    export_model: bool,
    save_rng_state: bool,
    has_script: bool,
) -> None:
    """`names` are those of `forward`'s parameters. `extras` has the module and the optimizer, which
    are pickled if the model is exported."""
    optimizer, program = extras["optimizer"], session.function.latest
    assert program
    if isinstance(program.update, KeptGradients):
        raise Error(
            f"An export cannot hold {type(optimizer).__name__}'s step hooks, its own step(), or "
            "weights that are tied by their memory. "
            "Remove them first, or save the state_dict() of the model and of the optimizer."
        )
    description = {"training": optimizer is not None, "options": options._describe()}
    if has_script:
        description["has_script"] = True
    if len(set(session.optimizer_state.counters.values())) > 1:
        description["step_counters"] = session.optimizer_state.counters
    with (
        archive.writing(path_of(filename), _read_back) as writer,
        optim._without_device_state(optimizer),
    ):
        writer.add_json("executor.json", encode(description, _refuse))
        _write_call(writer, session, names, optimizer)
        export.write_program(
            writer,
            program.micro_batch,
            session.store,
            session.weights.tensors,
            extras if export_model else None,
            save_rng_state,
        )


def _description(reader: archive.Reader) -> dict[str, Any]:
    if "executor.json" not in reader and call.DESCRIPTION in reader:
        raise Error("The file is from tremula.export, not from PopTorch. Use tremula.load.")
    return decode(reader.read_json("executor.json"), _refuse)


def importPoptorchMetadataFromFile(filename: FileName) -> dict[str, Any]:
    """Whether the export trains, and its options."""
    with archive.reading(path_of(filename)) as reader:
        return _description(reader)


def read_settings(reader: archive.Reader) -> tuple[bool, Options]:
    """Whether the export trains, and its options."""
    description = _description(reader)
    return description["training"], Options._from_description(description["options"])


def has_script(reader: archive.Reader) -> bool:
    """Whether `forward` has effects in Python, which the stored program lacks."""
    return _description(reader).get("has_script", False)


def read_counters(reader: archive.Reader) -> dict[str, str]:
    return _description(reader).get("step_counters", {})


def read_executable(
    filename: FileName, trains: bool, own_options: Options
) -> tuple[tuple[Any, ...], dict[str, torch.Tensor]]:
    """The arguments and the random state of an export that fits these settings."""
    with archive.reading(path_of(filename)) as reader:
        training, options = read_settings(reader)
        stored = export.StoredProgram(reader, unpickle=False)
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
