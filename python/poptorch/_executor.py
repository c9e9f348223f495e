"""The executor that `trainingModel` and `inferenceModel` return."""

import dataclasses
import sys
import time
import types
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from poptorch import _saving, optim
from poptorch._arguments import BoundForward
from poptorch._blocks import module_repr
from poptorch._checks import expect
from poptorch._differences import Difference
from poptorch._optimizer_link import OptimizerLink
from poptorch._replica_groups import Groupings
from poptorch._run_settings import check_wrapping, run_settings
from poptorch._step import anchors
from poptorch._step.captures import Arguments
from poptorch._step.form import Form
from poptorch._step.modes import Modes
from poptorch._step.program import CompiledProgram
from poptorch._step.session import Session
from poptorch._stepwise_call import StepwiseCall
from poptorch._timings import Timings
from poptorch.enums import ConnectionType, OutputMode
from poptorch.options import Options
from tremula.core import locks
from tremula.core.function import Function
from tremula.errors import Error, located, strict
from tremula.inspection import Inspection
from tremula.log import WarnOnce, logger
from tremula.torch import private
from tremula.torch.state import tracking
from tremula.torch.state.export import MicroBatch
from tremula.torch.state.references import References

_STEPS_ON_HOST = object()  # in place of a result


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
        self._references = References(model, optimizer)
        options._freeze()
        self._options = options.clone()
        if self._options.defaultOutputMode():
            self._options.outputMode(OutputMode.Final if training else OutputMode.All)
        self._options._freeze()
        self._model, self._training = model, training
        self._user_model = model if user_model is None else user_model
        self._forward = BoundForward(model, loss)
        self._attached = False
        self._follows_host = False  # even where an IPU's ways stay, as Lightning's callbacks expect
        self._is_strict = strict()
        self._tracked: dict[int, Any] = {}
        self._warn = WarnOnce()
        self._modes = Modes(model, training, self._warn)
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
        self._model.train(mode)
        self._user_model.train(mode)
        self._modes.follow()
        if self._session:
            self._session.form.forget_guard()
        return self._user_model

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
        if not (session := self._session):
            return Inspection([], 0, 0, 0)
        sizes = session.sharing.varying_sizes(self._forward.names)
        return dataclasses.replace(session.function.inspect(), varying_sizes=sizes)

    def _programs(self, caller: str) -> Function[Any]:
        return self._compiled(f"tremula.{caller}()").function

    # Compiling and running.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._attached:
            self._expect_device()
        arguments = self._forward.bind(args, kwargs)
        named = self._references.kept()
        try:
            return self._call(arguments)
        finally:
            self._fetch_exposed(named)

    def _call(self, arguments: Arguments) -> Any:
        if not (self._link and self._link.steps_on_host()):
            result = self._with_program(arguments, self._run_whole)
            if result is not _STEPS_ON_HOST:
                return result
        assert self._link
        call = StepwiseCall(self._link, self._run, self._update_host)
        return call(lambda update: self._with_program(arguments, update))

    def _run_whole(self, *given: Any) -> Any:
        """Following the host may have shown that the optimizer must step there."""
        is_cut = self._link and self._link.settings.structure.steps_on_host
        return _STEPS_ON_HOST if is_cut else self._run(*given)

    def _fetch_exposed(self, named: list[torch.Tensor]) -> None:
        """Those that the user can read past any hook."""
        session = self._session
        if not session or not session.store.host_is_stale or self._is_strict:
            return
        if names := session.weights.aliased() + session.weights.names_of(named):
            session.weights.download_some(names)

    def _with_program(self, arguments: Arguments, action: Callable[..., Any]) -> Any:
        """Calls `action` between other threads' calls, when the device is up to date."""
        while True:
            self._follow_host()
            session, program, tensors = self._prepare(arguments)
            # A script may find that it needs another program.
            with locks.compiling if program.has_script else nullcontext(), session.store.lock:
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
            self._note_writes(session)  # for a signal handler that saves the model
            return session.run(program, arguments, tensors)
        finally:
            self._note_writes(session)  # a failed call may have made some updates
            self._call_times = start, time.perf_counter()

    def _note_writes(self, session: Session) -> None:
        if self._link:
            session.store.host_is_stale = True
            self._link.device_has_changed()
        elif session.weights.written and not self._is_strict:
            session.store.host_is_stale = True
            if len(self._tracked) != len(session.weights.written):
                written = [session.weights.tensors[name] for name in session.weights.written]
                tracking.track([self._model], self, written)

    def _follow_host(self) -> None:
        """Finds what the program has changed since the last call."""
        if self._link:
            self._link.follow()
        if (session := self._session) is None:
            return
        session.weights.fetch_from_peers()
        with private.without_function_hooks():
            holds, edited = self._attached and session.form.holds(), session.weights.edited()
            if holds and not edited:
                return
        with locks.compiling, session.store.lock:
            if self._follow_form(session):
                return
            if not self._attached:
                session.weights.upload(for_peers=False)
            elif edited:
                self._follow_edits(session, edited)
            if self._link and edited:
                self._link.follow_ties()

    def _follow_edits(self, session: Session, edited: list[str]) -> None:
        weights = session.weights
        if self._follows_host or (self._training and not self._is_strict):
            return weights.upload(edited)
        followed = [name for name in edited if name in weights.written and not self._is_strict]
        ignored = [name for name in edited if name not in followed]
        weights.upload(followed)
        weights.overlook(ignored)
        if ignored and not self._is_strict:
            occasion = f"'{ignored[0]}' was written on the host."
            self._warn(Difference.OWN_WEIGHTS, Difference.OWN_WEIGHTS.warning(occasion))

    def _follow_form(self, session: Session) -> bool:
        """Whether the session has had to start over."""
        with private.without_function_hooks():
            change = session.function.latest and session.form.change()
            if (
                session.function.latest
                and change is None
                and not session.weights.is_bound_to(self._model)
            ):
                self._update_host()
                self._track_weights()
                session.weights.upload(session.weights.bind(self._model))
                if self._link:
                    self._link.follow_replaced_weights()
        session.follow_changed_numbers()
        if change is not None:
            if change and not self._follows_host:
                self._warn(
                    "change",
                    f"{change} has changed, so the model is compiled again, as it is after each "
                    "such change. Pass what changes often as a tensor, or keep it in a buffer.",
                )
            if self._link:
                self._update_host()
                self._link.fetch()
            else:
                session.weights.download()
                tracking.track([], self)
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
        self._modes.reset()
        self._modes.may_keep = not self._follows_host
        fetch = weakref.WeakMethod(self._update_host)
        settings = run_settings(self._options, self._training, self._model, name)
        session = Session(
            self._model,
            self._forward,
            dataclasses.replace(settings, updates_statistics=self._training or self._follows_host),
            self._link.settings if self._link else None,
            Form(self._model, self._training, self._modes),
            lambda: (alive := fetch()) and alive(),
            self._warn,
        )
        session.weights.follows_all = self._follows_host
        return session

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
            with session.exporting(arguments) as has_script, session.form.kept_settings():
                names, how = self._forward.names, (export_model, save_rng_state, has_script)
                _saving.save(filename, session, self.options, names, extras, *how)

        self._compiled("save()").stop_sharing(arguments)
        self._with_program(arguments, write)

    def compileAndExport(
        self, filename: _saving.FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        if "dynamic_shapes" in kwargs:
            raise Error("Only tremula.export takes dynamic_shapes. Give it the plain function.")
        self._follow_host()
        self._prepare(self._forward.bind(args, kwargs))
        self.save(filename, export_model)

    def loadExecutable(self, filename: _saving.FileName) -> None:
        """Compiles this module, with its own weights, for the file's arguments and random state."""
        self._modes.follow()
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
        tracking.update_class(self._model)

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
        elif self._tracked:
            tracking.track([], self)  # until the next call

    def _note_use(self, registry: dict[str, Any], name: str) -> None:
        self._references.note_use(registry, name)

    def _between_calls(self) -> AbstractContextManager[Any]:
        return self._session.store.lock if self._session else nullcontext()

    def copyWeightsToHost(self) -> None:
        session = self._compiled("copyWeightsToHost()")
        session.weights.fetch_from_peers()
        session.weights.download(keeps_edits=not self._is_strict)

    def copyWeightsToHostIfNeeded(self) -> bool:
        stale = self._session is not None and self._session.store.host_is_stale
        if stale:
            self.copyWeightsToHost()
        return stale

    def _update_host(self) -> bool:
        return self.copyWeightsToHostIfNeeded()

    def copyWeightsToDevice(self) -> None:
        """Under TREMULA_STRICT, this undoes any training that has not been fetched."""
        session = self._compiled("copyWeightsToDevice()")
        session.weights.fetch_from_peers()
        if not self._is_strict:
            self._update_host()
        with locks.compiling, session.store.lock:
            if not self._follow_form(session):
                session.store.host_is_stale = False
                session.weights.upload()

    def copyNamedBuffersToDevice(self) -> None:
        session = self._compiled("copyNamedBuffersToDevice()")
        if not self._options.exists("updatable_named_buffers"):
            raise Error("No buffers are named. Use opts.updatableNamedBuffers([...]).")
        with locks.compiling, session.store.lock:
            if not self._is_strict:
                self._update_host()
            if not self._follow_form(session):
                session.weights.upload(self._options.updatable_named_buffers)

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
