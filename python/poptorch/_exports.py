"""Saving an executor to a file, and loading it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tremula._engine as _engine

from poptorch import optim
from poptorch._checks import expect
from poptorch.options import Options
from tremula import archive
from tremula.errors import Error, located
from tremula.log import logger
from tremula.torch.run import export
from tremula.torch.run.encoding import decode, encode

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


def _read_settings(reader: archive.Reader) -> tuple[bool, Options]:
    """Whether the export trains, and its options."""
    description = decode(reader.read_json("executor.json"), _refuse)
    return description["training"], Options._from_description(description["options"])


def load_executable(executor: "PoplarExecutor", filename: FileName) -> None:
    with archive.reading(_path(filename)) as reader:
        stored = export.StoredProgram(reader, unpickle=False)
        training, options = _read_settings(reader)
        arguments, random_state = stored.arguments(), stored.variables("random/")
    theirs, ours = options.toDict(), executor.options.toDict()
    for name, saved, own in [
        ("training", training, executor._training),
        *((n, theirs[n], ours[n]) for n in _COUNTS),
    ]:
        if saved != own:
            raise Error(
                f"{filename} was exported with {name}={saved}, but this model has {own}. Make "
                "them equal."
            )
    executor._prepare(arguments)[0].restore(random_state)


def load(
    filename: FileName, edit_opts_fn: Callable[[Options], None] | None = None
) -> "PoplarExecutor":
    """A compiled executor with a module of its own. This runs pickle: load only files you trust."""
    from poptorch._executor import PoplarExecutor

    try:
        with archive.reading(_path(filename)) as reader:
            if has_model := export.PICKLE in reader:
                stored = export.StoredProgram(reader, unpickle=True)
                training, options = _read_settings(reader)
                micro_batch = stored.micro_batch()
                weights = stored.variables("model/")
                state = stored.variables("random/", "optimizer/", "loss_scale")
    except archive.NewerFormat as error:
        raise AssertionError(located(error.message)) from None
    expect(
        has_model,
        f"{filename} was saved without its model. Wrap the model, and call its loadExecutable().",
    )
    with _blaming_edits(filename):
        options, extras = options._online(), stored.extras
        before = _bearing_on_graph(options)
    if edit_opts_fn:
        edit_opts_fn(options)
    graph_holds = _bearing_on_graph(options) == before  # else the module is captured again
    with _blaming_edits(filename) if graph_holds else contextlib.nullcontext():
        executor = PoplarExecutor(
            extras["module"],
            options,
            training,
            optimizer=extras["optimizer"],
            user_model=extras["user_module"],
            loss=extras["loss"],
        )
        session = executor._prepare(micro_batch.arguments, micro_batch if graph_holds else None)[0]
        session.restore(state | weights if graph_holds else state)
    return executor


@contextlib.contextmanager
def _blaming_edits(filename: FileName) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Error(
            f"The parts of {filename} do not fit together ({error!r}), though its checksums hold. "
            "If it was edited, export the model again."
        ) from error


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
