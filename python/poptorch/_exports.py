"""Makes an executor, or StableHLO, from an export."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tremula._engine as _engine
from poptorch._checks import expect
from poptorch._executor import PoplarExecutor
from poptorch._saving import (
    FileName,
    follow_learning_rates,
    has_script,
    path_of,
    read_counters,
    read_settings,
)
from poptorch.options import Options
from tremula.core import archive
from tremula.core.store import Role
from tremula.errors import Error, located
from tremula.log import logger
from tremula.torch import structures
from tremula.torch.state import call, export

_FOLD_BUDGET = 128 << 20


def load(
    filename: FileName, edit_opts_fn: Callable[[Options], None] | None = None
) -> PoplarExecutor:
    """A compiled executor with a module of its own. This runs pickle: load only files you trust."""
    try:
        with archive.reading(path_of(filename)) as reader:
            training, options = read_settings(reader)
            if has_model := export.PICKLE in reader:
                stored = export.StoredProgram(reader, unpickle=True)
                follow_learning_rates(reader, stored, stored.extras["optimizer"])
                micro_batch, counters = stored.micro_batch(), read_counters(reader)
                weights, needs_capture = stored.variables(Role.model), has_script(reader)
                state = stored.variables(Role.random, Role.optimizer, Role.other)
    except archive.NewerFormat as error:
        raise AssertionError(located(error.message)) from None
    expect(
        has_model,
        f"{filename} was saved without its model. Wrap the model and call its loadExecutable(), or "
        "use tremula.load.",
    )
    with _blaming_edits(filename):
        options, extras = options._online(), stored.extras
        before = _bearing_on_graph(options)
    if edit_opts_fn:
        edit_opts_fn(options)
    graph_holds = _bearing_on_graph(options) == before  # else the module is captured again
    graph_holds &= not needs_capture
    # Some exports have the tensors in an argument's attributes as constants.
    inputs = structures.tensors_of(micro_batch.arguments)
    graph_holds &= len(inputs) == len(micro_batch.program.inputs)
    with _blaming_edits(filename) if graph_holds else contextlib.nullcontext():
        executor = PoplarExecutor(
            extras["module"],
            options,
            training,
            optimizer=extras["optimizer"],
            user_model=extras["user_module"],
            loss=extras["loss"],
        )
        captured = micro_batch if graph_holds else None
        session, program, _ = executor._prepare(micro_batch.arguments, captured)
        session.restore(state | weights if graph_holds else state)
        session.seed.is_own |= "random/seed" in state
        if executor._link:
            session.optimizer_state.adopt(counters, program.counters)
            session.drop_programs_with_old_counters()
            executor._link.device_has_changed()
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
    with archive.reading(path_of(filename)) as reader:
        if reader.version == archive.VARYING_SIZES_VERSION:
            raise Error("StableHLO needs fixed shapes. Export the call without dynamic_shapes.")
        text = reader.read(call.PROGRAM).decode() if reader.version > 1 else None
        program = _engine.Program.parse(text) if text else None
    try:
        program = program or load(filename)._program("export").step
    except AssertionError as error:
        raise Error(str(error)) from None
    printed = _engine.to_stablehlo(program, _FOLD_BUDGET, "tremula_host_call", 1, True)
    if calls := ", ".join(program.host_calls):
        logger.warning(f"The program calls the host for {calls}, which other tools cannot do.")
    return str(printed.text)


def _bearing_on_graph(options: Options) -> dict[str, Any]:
    description = options._describe()
    for name in ("ipu_id", "connection_type"):
        description["values"].pop(name, None)
    return description
