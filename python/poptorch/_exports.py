"""Saving an executor to a file, and loading it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tremula._engine as _engine

from poptorch import optim
from poptorch._checks import expect
from poptorch.options import Options
from tremula import archive
from tremula.errors import Error, located
from tremula.log import logger
from tremula.torch import export
from tremula.torch.capture import MicroBatch
from tremula.torch.encoding import decode, encode

if TYPE_CHECKING:
    from poptorch._executor import PoplarExecutor

FileName = str | os.PathLike[str]
_COUNTS = ("device_iterations", "gradient_accumulation", "replication_factor")
_FOLD_BUDGET = 128 << 20


def _path(filename: FileName) -> Path:
    return Path(filename, "model.poptorch") if os.path.isdir(filename) else Path(filename)


def _refuse(value: Any) -> Any:
    raise Error(
        f"An option holds a {type(value).__name__}, which cannot be saved. Use plain values."
    )


def save(
    executor: "PoplarExecutor", filename: FileName, export_model: bool, save_rng_state: bool
) -> None:
    session, optimizer = executor._compiled("save()"), executor._optimizer
    executor._synchronise()
    executor.copyWeightsToHostIfNeeded()
    extras = {
        "module": executor._model,
        "user_module": executor.model,
        "optimizer": optimizer,
        "loss": executor._forward.loss,
    }
    description = {"training": executor._training, "options": executor.options._describe()}
    with archive.writing(_path(filename)) as writer, optim._without_device_state(optimizer):
        writer.add_json("executor.json", encode(description, _refuse))
        export.write_program(writer, session, extras if export_model else None, save_rng_state)


def importPoptorchMetadataFromFile(filename: FileName) -> dict[str, Any]:
    """Whether the export trains, and its options."""
    with archive.reading(_path(filename)) as reader:
        return decode(reader.read_json("executor.json"), _refuse)


def load_executable(executor: "PoplarExecutor", filename: FileName) -> None:
    with archive.reading(_path(filename)) as reader:
        stored = export.StoredProgram(reader, unpickle=False)
        description = decode(reader.read_json("executor.json"), _refuse)
        theirs, ours = (
            Options._from_description(description["options"]).toDict(),
            executor.options.toDict(),
        )
        for name, saved, own in [
            ("training", description["training"], executor._training),
            *((n, theirs[n], ours[n]) for n in _COUNTS),
        ]:
            if saved != own:
                raise Error(
                    f"{filename} was exported with {name}={saved}, but this model has {own}. Make "
                    "them equal."
                )
        session = executor._prepare(stored.arguments())[0]
        session.restore(stored.variables("random/"))


def load(
    filename: FileName, edit_opts_fn: Callable[[Options], None] | None = None
) -> "PoplarExecutor":
    """A compiled executor with a module of its own. This runs pickle: load only files you trust."""
    from poptorch._executor import PoplarExecutor

    try:
        with archive.reading(_path(filename)) as reader:
            expect(
                export.PICKLE in reader,
                f"{filename} was saved without its model. Wrap the model, and call its "
                "loadExecutable().",
            )
            stored = export.StoredProgram(reader, unpickle=True)
            description = decode(reader.read_json("executor.json"), _refuse)
            options = Options._from_description(description["options"])._online()
            micro_batch: MicroBatch | None = stored.micro_batch()
            if edit_opts_fn:
                before = _bearing_on_graph(options)
                edit_opts_fn(options)
                if _bearing_on_graph(options) != before:
                    micro_batch = None  # so the module is captured again
            extras = stored.extras
            executor = PoplarExecutor(
                extras["module"],
                options,
                description["training"],
                None,
                extras["optimizer"],
                extras["user_module"],
                loss=extras["loss"],
            )
            session = executor._prepare(stored.arguments(), micro_batch)[0]
            for prefix in (
                "random/",
                "optimizer/",
                "loss_scale",
                *(["model/"] if micro_batch else []),
            ):
                session.restore(stored.variables(prefix))
            return executor
    except archive.NewerFormat as error:
        raise AssertionError(located(error.message)) from None


def to_stablehlo(filename: FileName) -> str:
    """The program of one whole call."""
    try:
        program = load(filename)._compiled("export").latest
    except AssertionError as error:
        raise Error(str(error)) from None
    assert program
    if program.host_names:
        calls = ", ".join(dict.fromkeys(program.host_names))
        logger.warning(f"The program calls the host for {calls}, which other tools cannot do.")
    return str(_engine.to_stablehlo(program.step, _FOLD_BUDGET, "tremula_host_call", 1, True).text)


def _bearing_on_graph(options: Options) -> dict[str, Any]:
    description = options._describe()
    for name in ("ipu_id", "connection_type"):
        description["values"].pop(name, None)
    return description
