"""The executor that `trainingModel` and `inferenceModel` return."""

import dataclasses
import sys
import time
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from poptorch import _saving, optim
from poptorch._arguments import BoundForward
from poptorch._blocks import module_repr
from poptorch._checks import expect
from poptorch._optimizer_link import OptimizerLink
from poptorch._replica_groups import Groupings
from poptorch._run_settings import check_wrapping, run_settings
from poptorch._step import anchors
from poptorch._step.form import Form
from poptorch._step.program import CompiledProgram
from poptorch._step.session import Arguments, Session
from poptorch._stepwise_call import StepwiseCall
from poptorch._timings import Timings
from poptorch.enums import ConnectionType, OutputMode
from poptorch.options import Options
from tremula.core import locks
from tremula.core.function import Function
from tremula.errors import Error, located
from tremula.inspection import Inspection
from tremula.log import WarnOnce, logger
from tremula.torch import private
from tremula.torch.state import tracking
from tremula.torch.state.export import MicroBatch


class PoplarExecutor(Timings):
    """Compiles a module at the first call, and runs it on its own copy of the weights."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options | None,
        training: bool,
        poptorch_version: str | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        user_model: torch.nn.Module | None = None,
        *,
        loss: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        """`user_model` is the module that attributes are forwarded to, if `model` only wraps it."""
        self._session: Session | None = None
        expect(
            isinstance(model, torch.nn.Module),
            f"The model must be a torch.nn.Module, not a {type(model).__name__}.",
        )
        options = Options() if options is None else options
        expect(
            isinstance(options, Options),
            f"The options must be a poptorch.Options, not a {type(options).__name__}.",
        )
        check_wrapping(options, training)
        options._freeze()
        self._options = options.clone()
        if self._options.defaultOutputMode():
            self._options.outputMode(OutputMode.Final if training else OutputMode.All)
        self._options._freeze()
        self._model, self._training = model, training
        self._user_model = model if user_model is None else user_model
        self._forward = BoundForward(model, loss)
        self._attached = False
        self._root_mode = model.training  # which is fixed here, and the layers' at compilation
        self._follows_host = False  # in all things, where an IPU kept its own weights and settings
        self._tracked: dict[int, Any] = {}
        self._warn = WarnOnce()
        self._link: OptimizerLink | None = None
        if training:
            if tracking.trainers_of(model):
                raise RuntimeError(
                    located("This module already has a training model. Call its destroy() first.")
                )
            weights = [p for _, p in model.named_parameters()]
            optimizer = optimizer or optim.SGD([{"params": weights}], lr=0.01)
            self._link = OptimizerLink(optimizer, model, self._options, self._warn)
            self._track_weights()

    def __getattr__(self, name: str) -> Any:
        if "_user_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self._user_model, name)

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __del__(self) -> None:
        # The module and the optimizer outlive the executor, and must not lose their training.
        if not sys.is_finalizing():
            with private.concrete_anywhere():
                self._hand_back()

    @property
    def model(self) -> torch.nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    @property
    def per_replica_params(self) -> Groupings:
        return Groupings(self._model, self.isCompiled)

    def train(self, mode: bool = True) -> torch.nn.Module:
        self._root_mode = mode
        self._model.train(mode)
        return self._user_model.train(mode)

    def eval(self) -> torch.nn.Module:
        return self.train(False)

    @property
    def _executable(self) -> CompiledProgram | None:
        return self._session.function.latest if self._session else None

    @property
    def _executable_inputs(self) -> Any:
        return self._executable and types.SimpleNamespace(
            args=self._executable.micro_batch.arguments
        )

    def _debugGetPopartIR(self) -> str:
        """Tremula's own IR of one micro-batch."""
        return self._program("_debugGetPopartIR()").micro_batch.program.text(False)

    def _inspect(self) -> Inspection:
        return self._session.function.inspect() if self._session else Inspection([], 0, 0, 0)

    def _programs(self, caller: str) -> Function[Any]:
        return self._compiled(f"tremula.{caller}()").function

    # Compiling and running.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._attached:
            self._expect_device()
        arguments = self._forward.bind(args, kwargs)
        if self._link and self._link.steps_on_host():
            call = StepwiseCall(self._link, self._run, self._update_host)
            return call(lambda update: self._with_program(arguments, update))
        return self._with_program(arguments, self._run)

    def _with_program(self, arguments: Arguments, action: Callable[..., Any]) -> Any:
        """Calls `action` between other threads' calls, when the device is up to date."""
        while True:
            self._follow_host()
            session, program, tensors = self._prepare(arguments)
            with session.store.lock:
                session.weights.catch_up()
                if self._link and not program.is_dropped:
                    self._link.before_call()
                if not program.is_dropped:
                    return action(session, program, arguments, tensors)

    def _run(
        self,
        session: Session,
        program: CompiledProgram,
        arguments: Arguments,
        tensors: list[torch.Tensor],
    ) -> Any:
        start = time.perf_counter()
        self._attached = True
        try:
            self._note_training(session)  # for a signal handler that saves the model
            return session.run(program, arguments, tensors)
        finally:
            self._note_training(session)  # a failed call may have made some updates
            self._call_times = start, time.perf_counter()

    def _note_training(self, session: Session) -> None:
        if self._link:
            session.store.host_is_stale = True
            self._link.device_has_changed()

    def _follow_host(self) -> None:
        """Finds what the program has changed since the last call."""
        if self._link:
            self._link.follow()
        if (session := self._session) is None:
            return
        session.weights.fetch_from_peers()
        with private.without_function_hooks():
            holds, weights = self._attached and session.form.holds(), session.weights
            only_warns = holds and not self._follows_host
            edited = weights.probably_edited() if only_warns else weights.edited()
            if holds and not edited:
                return
        with locks.compiling, session.store.lock:
            if self._follow_form(session, edited):
                return
            if not self._attached:
                session.weights.upload(for_peers=False)
            elif self._follows_host:
                session.weights.upload(edited)
            elif edited:
                self._warn(
                    "edit",
                    f"'{edited[0]}' was written on the host, but as on an IPU the model keeps its "
                    "own copy. Call its copyWeightsToDevice() after such a write.",
                )

    def _follow_form(self, session: Session, edited: Collection[str]) -> bool:
        """Whether the session has had to start over. The host keeps what it has `edited`."""
        with private.without_function_hooks():
            change = session.function.latest and session.form.change()
            if (
                session.function.latest
                and not change
                and not session.weights.is_bound_to(self._model)
            ):
                self._update_host()
                self._track_weights()
                session.weights.upload(session.weights.bind(self._model))
                if self._link:
                    self._link.follow_replaced_weights()
        if change:
            if not self._follows_host:
                self._warn(
                    "change",
                    f"{change} has changed, so the model is compiled again, as it is after each "
                    "such change. Pass what changes often as a tensor, or keep it in a buffer.",
                )
            if self._link:
                self._update_host()
                self._link.fetch()
            else:
                session.weights.download(edited)
            session.start_over()
        return session.function.latest is None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, without running."""
        if self._session:
            logger.warning(located("The model is already compiled."))
        else:
            self._prepare(self._forward.bind(args, kwargs))

    def isCompiled(self) -> bool:
        return self._session is not None

    def _prepare(
        self, arguments: Arguments, captured: MicroBatch | None = None
    ) -> tuple[Session, CompiledProgram, list[torch.Tensor]]:
        if (session := self._session) and session.function.latest:
            return session, *session.program_for(arguments)
        with locks.compiling, private.on_the_cpu():
            if (session := self._session) and session.function.latest:  # another thread came first
                return session, *session.program_for(arguments)
            return self._first_program(arguments, captured)

    def _first_program(
        self, arguments: Arguments, captured: MicroBatch | None
    ) -> tuple[Session, CompiledProgram, list[torch.Tensor]]:
        self._track_weights()  # the module may have changed since it was wrapped
        if self._link:
            self._link.before_compiling()
        session = self._session or self._new_session()
        program, tensors = session.program_for(arguments, captured)
        with private.without_function_hooks():
            session.form.change()  # which warns of what is kept
        self._attached = self._options.connection_type != ConnectionType.Never
        self._session = session
        if self._link:
            self._link.session = session
        return session, program, tensors

    def _new_session(self) -> Session:
        name = type(self._user_model).__name__
        form = Form(self._model, self._training, not self._follows_host, self._warn)
        # `executor.model.eval()` reached an inference model's own root.
        is_switched_off = not self._training and not self._model.training
        form.keep_mode(self._model, self._root_mode and not is_switched_off)
        fetch = weakref.WeakMethod(self._update_host)
        settings = run_settings(self._options, self._training, self._model, name)
        return Session(
            self._model,
            self._forward,
            dataclasses.replace(settings, updates_statistics=self._training or self._follows_host),
            self._link.settings if self._link else None,
            form,
            (lambda: (alive := fetch()) and alive()) if self._training else None,
            self._warn,
        )

    def _compiled(self, action: str) -> Session:
        if self._session is None:
            raise Error(
                f"{action} needs a compiled model. Call the model, or its compile(), first."
            )
        return self._session

    @property
    def rng_state(self) -> list[int]:
        """The seed, then the number of calls since. Once it is used, it alone decides the draws."""
        seed = self._compiled("rng_state").seed
        seed.is_own = True
        return seed.read()

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        seed = self._compiled("rng_state").seed
        seed.write(state)
        seed.is_own = True

    def _program(self, action: str) -> CompiledProgram:
        program = self._compiled(action).function.latest
        if program is None:
            raise Error(f"{action} needs a compiled model, but this has changed. Call it first.")
        return program

    def getTensorNames(self) -> list[str]:
        """Those that `Options.anchorTensor` takes."""
        expect(self._session, "getTensorNames() needs a compiled model. Call the model first.")
        trained = dict(self._program("getTensorNames()").micro_batch.trained)
        return anchors.tensor_names(self._compiled("getTensorNames()").weights.tensors, trained)

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        anchored = self._program("getAnchoredTensor()").anchored
        expect(
            short_name in anchored,
            f"No tensor '{short_name}' was anchored in the last call. Use opts.anchorTensor(), "
            "then call the model.",
        )
        return anchored[short_name]

    # Files.

    def save(
        self, filename: _saving.FileName, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the program and all state for `poptorch.load`; see docs/exports.md."""
        arguments = self._program("save()").micro_batch.arguments
        extras = {
            "module": self._model,
            "user_module": self.model,
            "optimizer": self._optimizer,
            "loss": self._forward.loss,
        }

        def write(session: Session, *_: Any) -> None:
            self._update_host()
            session.seed.is_own |= save_rng_state
            with session.form.kept_settings():
                names = self._forward.names
                _saving.save(
                    filename, session, self.options, names, extras, export_model, save_rng_state
                )

        self._with_program(arguments, write)

    def compileAndExport(
        self, filename: _saving.FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self._follow_host()
        self._prepare(self._forward.bind(args, kwargs))
        self.save(filename, export_model)

    def loadExecutable(self, filename: _saving.FileName) -> None:
        """Compiles this module, with its own weights, for the file's arguments and random state."""
        self._root_mode = self._model.training
        arguments, random_state = _saving.read_executable(filename, self._training, self.options)
        self._follow_host()
        session = self._prepare(arguments)[0]
        session.restore(random_state)
        session.seed.is_own |= bool(random_state)

    # The device.

    def _expect_device(self) -> None:
        expect(
            self._options.connection_type != ConnectionType.Never,
            "An offline target can compile but not run. Change the connection type.",
        )

    def isAttachedToDevice(self) -> bool:
        return self._attached

    _is_attached = property(isAttachedToDevice)  # libraries' subclasses read it

    def attachToDevice(self) -> None:
        self._compiled("attachToDevice()")
        self._expect_device()
        if self._attached:
            raise Error("The model is already attached.")
        self._follow_host()
        self._attached = True

    def detachFromDevice(self) -> None:
        """Keeps the program and all state. The next call attaches again."""
        self._compiled("detachFromDevice()")
        if not self._attached:
            raise Error("The model is not attached.")
        self.copyWeightsToHostIfNeeded()
        self._attached = False

    def destroy(self) -> None:
        """Fetches the weights and the optimizer's state, and frees the program."""
        if self._session:
            self._hand_back()
            self._session.weights.forget()
        self._session, self._attached = None, False
        if self._link:
            self._link.session = None
            tracking.track([], self)

    def _hand_back(self) -> None:
        if self._session:
            self._update_host()
            if self._link:
                self._link.hand_back()

    # Weights.

    def _track_weights(self) -> None:
        tracking.refresh_parts(self._model)
        if self._training:
            tracking.track([self._model, self._user_model], self)

    def _note_exposure(self, tensor: torch.Tensor) -> None:
        if self._session:
            self._session.weights.suspect(tensor)

    def _between_calls(self) -> AbstractContextManager[Any]:
        return self._session.store.lock if self._session else nullcontext()

    def copyWeightsToHost(self) -> None:
        session = self._compiled("copyWeightsToHost()")
        weights = session.weights
        weights.fetch_from_peers()
        with private.without_function_hooks():
            edited = [] if session.store.host_is_stale else weights.edited(weights.written)
        if edited:
            self._warn(
                "edit",
                f"As on an IPU, copyWeightsToHost() undoes the host's write to '{edited[0]}'. To "
                "keep such a write, call copyWeightsToDevice() after it.",
            )
        weights.download()
        tracking.recompute_derived(self._model)

    def copyWeightsToHostIfNeeded(self) -> bool:
        stale = self._session is not None and self._session.store.host_is_stale
        if stale:
            self.copyWeightsToHost()
        return stale

    def _update_host(self) -> bool:
        return self.copyWeightsToHostIfNeeded()

    def copyWeightsToDevice(self) -> None:
        """Overwrites the device's weights, and with them any training not yet fetched."""
        session = self._compiled("copyWeightsToDevice()")
        session.weights.fetch_from_peers()
        with locks.compiling, session.store.lock:
            if self._follow_form(session, session.weights.tensors):
                return
            if session.store.host_is_stale and session.weights.written:
                self._warn(
                    "overwrite",
                    "As on an IPU, copyWeightsToDevice() undoes the training since the weights "
                    "were last read. To keep it, call copyWeightsToHost() first.",
                )
            session.store.host_is_stale = False
            session.weights.upload()

    def copyNamedBuffersToDevice(self) -> None:
        session = self._compiled("copyNamedBuffersToDevice()")
        if not self._options.exists("updatable_named_buffers"):
            raise Error("No buffers are named. Use opts.updatableNamedBuffers([...]).")
        with locks.compiling, session.store.lock:
            names = self._options.updatable_named_buffers
            if not self._follow_form(session, names):
                session.weights.upload(names)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, **options: Any
    ) -> Any:
        self.copyWeightsToHostIfNeeded()
        outcome = self._user_model.load_state_dict(state_dict, strict, **options)
        if self._attached:
            self.copyWeightsToDevice()
        return outcome

    # The optimizer.

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """The device keeps its moments. Changed settings need this only under TREMULA_STRICT."""
        if not self._link:
            raise Error("An inference model has no optimizer. Use poptorch.trainingModel.")
        self._link.set(optimizer)

    @property
    def _optimizer(self) -> torch.optim.Optimizer | None:
        return self._link.optimizer if self._link else None


def _destroy_trainer(module: torch.nn.Module) -> None:
    """Ends the training model, and gives the module its own class back."""
    for trainer in tracking.trainers_of(module):
        assert isinstance(trainer, PoplarExecutor)
        trainer.destroy()
    for part in tracking.parts(module):
        tracking.update_class(part)


tracking.module_methods.update(copyWeightsToHostIfNeeded=tracking.refresh, destroy=_destroy_trainer)


def _module_of(model: torch.nn.Module | PoplarExecutor) -> torch.nn.Module:
    return model.model if isinstance(model, PoplarExecutor) else model


def trainingModel(
    model: torch.nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: Any = None,
    loss: Any = None,
) -> PoplarExecutor:
    """Wraps a module whose `forward` computes a loss. Each call trains it.

    In the oldest form, `trainingModel(model, options, loss, optimizer)`, the executor takes
    `(input, target)` and returns `(output, loss(output, target))`.
    """
    if callable(optimizer):
        optimizer, loss = loss, optimizer
    return PoplarExecutor(_module_of(model), options, True, optimizer=optimizer, loss=loss)


def inferenceModel(
    model: torch.nn.Module | PoplarExecutor, options: Options | None = None
) -> PoplarExecutor:
    """Wraps a module to run its `forward`. It does not call `eval()`."""
    return PoplarExecutor(_module_of(model), options, False)
