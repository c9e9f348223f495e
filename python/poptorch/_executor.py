"""The executor that `trainingModel` and `inferenceModel` return."""

import sys
import time
import types
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from poptorch import _exports, _host_weights, _optimizer_bridge, optim
from poptorch._arguments import BoundForward
from poptorch._blocks import module_repr
from poptorch._checks import expect
from poptorch._run_settings import check_wrapping, run_settings
from poptorch._timings import Timings
from poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode
from poptorch.options import Options
from tremula.errors import Error, located
from tremula.inspection import Inspection
from tremula.log import logger
from tremula.profiles import ProgramRecording
from tremula.torch.capture import anchors
from tremula.torch.capture.concrete import concrete
from tremula.torch.capture.micro_batch import MicroBatch
from tremula.torch.run import locks
from tremula.torch.run.program import CompiledProgram
from tremula.torch.run.session import Session
from tremula.torch.settings import OptimizerSettings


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
        self._host_is_stale = False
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
        self._host_version = 0  # counts a trainer's copies to the host
        self._seen_version: tuple[int, int] | None = None  # of the trainer of the same module
        self._optimizer: torch.optim.Optimizer | None = None
        self._optimizer_settings: OptimizerSettings | None = None
        if training:
            if _host_weights.trainer_of(model):
                raise RuntimeError(
                    located("This module already has a training model. Call its destroy() first.")
                )
            weights = [p for _, p in model.named_parameters()]
            self.setOptimizer(optimizer or optim.SGD([{"params": weights}], lr=0.01))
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
            with concrete():  # the collector may strike while another model is being captured
                self._hand_back()

    @property
    def model(self) -> torch.nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    @property
    def per_replica_params(self) -> dict[str, tuple[int, int]]:
        groupings = (
            (n, vars(p).get("_replica_grouping")) for n, p in self._model.named_parameters()
        )
        return {name: grouping for name, grouping in groupings if grouping}

    @property
    def _executable(self) -> CompiledProgram | None:
        return self._session.latest if self._session else None

    @property
    def _executable_inputs(self) -> Any:
        return self._executable and types.SimpleNamespace(
            args=self._executable.micro_batch.arguments
        )

    def _debugGetPopartIR(self) -> str:
        """Tremula's own IR of one micro-batch."""
        return self._program("_debugGetPopartIR()").micro_batch.program.text(False)

    def _inspect(self) -> Inspection:
        return self._session.inspect() if self._session else Inspection([], 0, 0, 0)

    def _recording(self) -> AbstractContextManager[list[ProgramRecording]]:
        return self._compiled("tremula.profile()").recording()

    # Compiling and running.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._attached:
            self._expect_device()
        session, program, tensors = self._prepare(self._forward.bind(args, kwargs))
        start = time.perf_counter()
        with session.lock:
            if not self._attached:
                self.attachToDevice()
            self._synchronise()
            try:
                self._host_is_stale = self._training  # for a signal handler that saves the model
                return session.run(program, tensors)
            finally:
                self._host_is_stale = self._training  # a failed call may have finished some updates
                self._call_times = start, time.perf_counter()

    def _synchronise(self) -> None:
        if self._training:
            self._upload_optimizer_state()
            # The call is its step; without this, PyTorch's schedulers warn that they came first.
            vars(self._optimizer)["_opt_called"] = True
        elif self._trainer_version() != self._seen_version:
            self.copyWeightsToDevice()

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, without running."""
        if self._session:
            logger.warning(located("The model is already compiled."))
        else:
            self._prepare(self._forward.bind(args, kwargs))

    def isCompiled(self) -> bool:
        return self._session is not None

    def _prepare(
        self, arguments: tuple[Any, ...], captured: MicroBatch | None = None
    ) -> tuple[Session, CompiledProgram, list[torch.Tensor]]:
        if not self._session:
            with locks.compiling:
                if not self._session:  # another thread may have come first
                    return self._start_session(arguments, captured)
        return self._session, *self._session.program_for(arguments)

    def _start_session(
        self, arguments: tuple[Any, ...], captured: MicroBatch | None
    ) -> tuple[Session, CompiledProgram, list[torch.Tensor]]:
        self._refresh_host()
        if self._optimizer:
            self._track_weights()  # the module may have changed since it was wrapped
            self._regroup_parameters(self._optimizer)
            _optimizer_bridge.warn_of_surprises(self._optimizer, self._model)
        buffers = dict(self._model.named_buffers())
        for name in self._options._values.get("updatable_named_buffers", ()):
            if name not in buffers:
                raise Error(
                    f"updatableNamedBuffers names '{name}', but the model's buffers are "
                    f"{list(buffers)}."
                )
        version = self._trainer_version()
        session = Session(
            self._model,
            self._forward,
            run_settings(
                self._options, self._training, self._model, type(self._user_model).__name__
            ),
            self._optimizer_settings,
        )
        program, tensors = session.program_for(arguments, captured)
        self._attached = self._options.connection_type != ConnectionType.Never
        self._seen_version, self._session = version, session
        return session, program, tensors

    def _compiled(self, action: str) -> Session:
        if self._session is None:
            raise Error(
                f"{action} needs a compiled model. Call the model, or its compile(), first."
            )
        return self._session

    @property
    def rng_state(self) -> list[int]:
        """The seed, then the number of calls so far."""
        return self._compiled("rng_state").random_state

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        self._compiled("rng_state").random_state = state

    def _program(self, action: str) -> CompiledProgram:
        program = self._compiled(action).latest
        assert program
        return program

    def getTensorNames(self) -> list[str]:
        """Those that `Options.anchorTensor` takes."""
        expect(self._session, "getTensorNames() needs a compiled model. Call the model first.")
        trained = dict(self._program("getTensorNames()").micro_batch.trained)
        return anchors.tensor_names(self._compiled("getTensorNames()").tensors, trained)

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
        self, filename: _exports.FileName, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the program and all state for `poptorch.load`; see docs/exports.md."""
        with self._compiled("save()").lock:
            _exports.save(self, filename, export_model, save_rng_state)

    def compileAndExport(
        self, filename: _exports.FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self._prepare(self._forward.bind(args, kwargs))
        self.save(filename, export_model)

    def loadExecutable(self, filename: _exports.FileName) -> None:
        """Compiles this module, with its own weights, for the file's arguments and random state."""
        self._forward.training = self._model.training
        _exports.load_executable(self, filename)

    # The device.

    def _expect_device(self) -> None:
        expect(
            self._options.connection_type != ConnectionType.Never,
            "An offline target can compile but not run. Change the connection type.",
        )

    def isAttachedToDevice(self) -> bool:
        return self._attached

    def attachToDevice(self) -> None:
        self._compiled("attachToDevice()")
        self._expect_device()
        if self._attached:
            raise Error("The model is already attached.")
        self._refresh_host()
        self.copyWeightsToDevice()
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
        if self._session is None:
            return
        self._hand_back()
        self._session, self._attached = None, False
        if self._training:
            for module in (self._model, self._user_model):
                _host_weights.untrack(module)

    def _hand_back(self) -> None:
        if self._session is None:
            return
        self.copyWeightsToHostIfNeeded()
        if isinstance(self._optimizer, optim.Optimizer) and not self._optimizer.ipu_state_is_dirty:
            self._optimizer._device_state = self._optimizer_state()
            self._optimizer.ipu_state_is_dirty = True

    # Weights.

    def _track_weights(self) -> None:
        self._refresh_host()
        for module in (self._model, self._user_model):
            _host_weights.track(module, self)

    def _refresh_host(self) -> None:
        """Any part of the module may belong to some trainer."""
        for _, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            _host_weights.refresh(tensor)

    def _trainer_version(self) -> tuple[int, int] | None:
        trainer = _host_weights.trainer_of(self._user_model)
        if trainer is None or trainer is self:
            return None
        trainer.copyWeightsToHostIfNeeded()
        return id(trainer), trainer._host_version

    def copyWeightsToHost(self) -> None:
        session = self._compiled("copyWeightsToHost()")
        with session.lock, concrete():  # a model that is being captured may use these weights
            session.download()
            self._host_is_stale = False
            self._host_version += 1

    def copyWeightsToHostIfNeeded(self) -> bool:
        stale = self._host_is_stale
        if stale:
            self.copyWeightsToHost()
        return stale

    def copyWeightsToDevice(self) -> None:
        """Overwrites the device's weights, and with them any training not yet fetched."""
        session = self._compiled("copyWeightsToDevice()")
        with session.lock:
            self._host_is_stale = False
            self._refresh_host()
            version = self._trainer_version()
            session.upload()
            self._seen_version = version

    def copyNamedBuffersToDevice(self) -> None:
        session = self._compiled("copyNamedBuffersToDevice()")
        if not self._options.exists("updatable_named_buffers"):
            raise Error("No buffers are named. Use opts.updatableNamedBuffers([...]).")
        session.upload(self._options.updatable_named_buffers)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        self.copyWeightsToHostIfNeeded()
        outcome = self._user_model.load_state_dict(state_dict, strict)
        if self._attached:
            self.copyWeightsToDevice()
        return outcome

    # The optimizer.

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Applies the optimizer's current settings. The device keeps its moments."""
        if not self._training:
            raise Error("An inference model has no optimizer. Use poptorch.trainingModel.")
        settings = _optimizer_bridge.read_settings(optimizer, self._model.named_parameters())
        if settings.structure.accumulator_type == torch.float16 and not getattr(
            optimizer, "use_combined_accum", False
        ):
            # Only shown: sums are float32 here, so the strategy changes nothing.
            self._options.Training._values["meanAccumulationAndReplicationReductionStrategy"] = (
                MeanReductionStrategy.Running
            )
        if self._session and self._optimizer_settings:
            was, now = self._optimizer_settings.structure, settings.structure
            if was.state_layout != now.state_layout:
                raise Error(
                    f"The optimizer cannot change from {was.state_layout} to {now.state_layout} "
                    "once compiled. Call destroy() first."
                )
            self._session.set_optimizer(settings)
        if isinstance(optimizer, optim.Optimizer) and optimizer is not self._optimizer:
            fetch = weakref.WeakMethod(self._optimizer_state)
            optimizer._fetch_device_state = lambda: alive() if (alive := fetch()) else None
        self._optimizer, self._optimizer_settings = optimizer, settings

    def _regroup_parameters(self, optimizer: torch.optim.Optimizer) -> None:
        """Follows changes to the module. Edits to the settings still wait for `setOptimizer`."""
        now = _optimizer_bridge.read_settings(optimizer, self._model.named_parameters())
        if (
            not self._optimizer_settings
            or now.structure.members != self._optimizer_settings.structure.members
        ):
            self._optimizer_settings = now

    def _optimizer_state(self) -> dict[str, Any] | None:
        offline = self._options.connection_type == ConnectionType.Never
        if self._session is None or self._optimizer_settings is None or offline:
            return None
        with self._session.lock:
            return _optimizer_bridge.download_state(self._session, self._optimizer_settings)

    def _upload_optimizer_state(self) -> None:
        optimizer = self._optimizer
        if (
            isinstance(optimizer, optim.Optimizer)
            and optimizer.ipu_state_is_dirty
            and self._session
            and optimizer._device_state
        ):
            adaptive = self._options.Training.automatic_loss_scaling
            _optimizer_bridge.upload_state(
                self._session,
                _optimizer_bridge.kind_of(optimizer),
                optimizer._device_state,
                adaptive,
            )
            optimizer.ipu_state_is_dirty = False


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
