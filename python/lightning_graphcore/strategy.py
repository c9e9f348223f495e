"""Runs a LightningModule's steps as compiled programs."""

import importlib
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

import popdist
import poptorch
from lightning_graphcore import _callbacks, _checkpoints, _loaders
from lightning_graphcore._steps import CompiledStep, Executors, divides
from tremula.torch import job

if TYPE_CHECKING:
    _Base = Any  # see __init__.py
else:
    _Base = object


class IPUStrategy(_Base):
    """`training_opts` and `inference_opts` overrule the Trainer's devices and accumulation."""

    _lightning_base = "strategies.ParallelStrategy"
    strategy_name = "ipu_strategy"
    root_device = torch.device("cpu")

    def __init__(
        self,
        accelerator: Any = None,
        device_iterations: int = 1,
        autoreport: bool = False,
        autoreport_dir: str | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        training_opts: poptorch.Options | None = None,
        inference_opts: poptorch.Options | None = None,
    ) -> None:
        self._base_arguments = {
            "accelerator": accelerator,
            "parallel_devices": parallel_devices,
            "cluster_environment": cluster_environment,
            "checkpoint_io": checkpoint_io,
            "precision_plugin": precision_plugin,
        }
        if hasattr(self, "_lightning_name"):
            super().__init__(**self._base_arguments)
        self.device_iterations = device_iterations
        self.autoreport, self.autoreport_dir = autoreport, autoreport_dir
        self._given = {True: training_opts, False: inference_opts}  # by whether they train
        self._options = dict(self._given)
        self._trainer_arguments: set[str] = set()  # those that the user gave
        self._trainer: Any = None  # while it runs
        self._accumulation = self._trainer_accumulation = 1
        self._steps: dict[tuple[Any, ...], CompiledStep] = {}
        self._training: CompiledStep | None = None
        self._resumed: dict[str, torch.Tensor] = {}

    def _serve_new_trainer(self, arguments: set[str]) -> None:
        """Drops the parts and the counts of any earlier one."""
        super().__init__(**self._base_arguments)
        self._trainer_arguments, self._options = arguments, dict(self._given)

    # Options.

    @property
    def training_opts(self) -> poptorch.Options:
        return self._options_for(True)

    @property
    def inference_opts(self) -> poptorch.Options:
        return self._options_for(False)

    @property
    def replication_factor(self) -> int:
        """That of the running stage."""
        if self._trainer is not None:
            return self._options_for(self._trainer.training).replication_factor
        known = self._options[True] or self._options[False]
        return known.replication_factor if known else self._device_count()

    def _device_count(self) -> int:
        if "devices" not in self._trainer_arguments and popdist.isPopdistEnvSet():
            return popdist.getNumLocalReplicas()
        return len(getattr(self, "parallel_devices", None) or [0])

    def _options_for(self, training: bool) -> poptorch.Options:
        if options := self._options[training]:
            return options
        options = poptorch.Options().deviceIterations(self.device_iterations)
        options.replicationFactor(self._device_count())
        if training:
            options.Training.gradientAccumulation(self._accumulation)
        if training and self._trainer is not None and self._trainer.precision == "16-mixed":
            options.Training.setAutomaticLossScaling(True)
        if seed := os.environ.get("PL_GLOBAL_SEED"):
            options.createOrSet(random_seed=int(seed))  # randomSeed() would also reseed PyTorch
        self._options[training] = options
        return options

    def _overrule(self, training: bool, setter: str, value: int, reason: str) -> None:
        options = self._options[training]
        if options is None:
            return
        accumulates = setter == "gradientAccumulation"
        was = options.Training.gradient_accumulation if accumulates else options.replication_factor
        if was != value:
            name = "training_opts" if training else "inference_opts"
            warnings.warn(f"{name} has {setter}({was}), but {reason}. Using {value}.", stacklevel=1)
            options = self._options[training] = options.clone()
            getattr(options.Training if accumulates else options, setter)(value)

    def _reconcile_options(self) -> None:
        self._overrule(False, "gradientAccumulation", 1, "inference has no gradients")

    # Setting up and tearing down.

    def _from_lightning(self, module: str) -> Any:
        return importlib.import_module(f"{self._lightning_name}.{module}")

    def setup(self, trainer: Any) -> None:
        self._release()
        self._trainer, self._options = trainer, dict(self._given)
        # A call accumulates by itself, so for Lightning each batch is a step.
        self._accumulation = self._trainer_accumulation = trainer.accumulate_grad_batches
        trainer.accumulate_grad_batches = 1
        # No public hook comes before Lightning rebuilds a loader for prediction.
        trainer._data_connector._prepare_dataloader = self._prepare_dataloader
        self._reconcile_options()
        self.precision_plugin.convert_module(self.lightning_module)  # as Lightning 2.0 does not
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._check_trainable()

    def _refusal(self, message: str) -> Exception:
        return self._from_lightning("utilities.exceptions").MisconfigurationException(message)

    def _check_trainable(self) -> None:
        if not self.lightning_module.automatic_optimization or len(self.optimizers) != 1:
            raise self._refusal(
                "On IPUs the optimizer is part of the compiled step. Use automatic optimization, "
                "with one optimizer; parameter groups can have their own settings."
            )
        is_overridden = self._from_lightning("utilities.model_helpers").is_overridden
        _callbacks.warn_of_gradient_hooks(self._trainer, is_overridden)
        if _callbacks.accumulation_schedule(self._trainer):
            if self._given[True] or self._trainer_accumulation != 1:
                raise self._refusal(
                    "GradientAccumulationScheduler does not go with training_opts or with "
                    "accumulate_grad_batches. Use just one of them."
                )
            self._trainer.reload_dataloaders_every_n_epochs = 1  # a call's size may change

    def _follow_accumulation(self, loader: Any) -> None:
        """As an epoch's loader is made."""
        if not (schedule := _callbacks.accumulation_schedule(self._trainer)):
            return
        if not _loaders.can_resize(loader):
            raise self._refusal(
                f"GradientAccumulationScheduler cannot resize a {type(loader).__name__}'s batches. "
                "Use a torch.utils.data.DataLoader."
            )
        accumulation = schedule.get_accumulate_grad_batches(self._trainer.current_epoch)
        if accumulation != self._accumulation:
            self._drop_steps()
            self._accumulation, self._options[True] = accumulation, None

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if trainer.fit_loop._skip_backward:
            return
        wanted = trainer.accumulate_grad_batches
        if schedule := _callbacks.accumulation_schedule(trainer):
            wanted = schedule.get_accumulate_grad_batches(trainer.current_epoch)
        if wanted != self._accumulation and (schedule or wanted != 1):
            raise self._refusal(
                f"accumulate_grad_batches has become {wanted} after the epoch's loader was made. "
                "On IPUs, change it with GradientAccumulationScheduler, and resume from a "
                "checkpoint of an epoch's end."
            )
        trainer.accumulate_grad_batches = 1

    def _keep_run_state(self) -> None:
        if self._training and self._training.executor.isCompiled():
            self._resumed = _checkpoints.run_state(self._training.executor)

    def _drop_steps(self) -> None:
        self._keep_run_state()
        for step in self._steps.values():
            step.executor.destroy()
        self._steps, self._training = {}, None

    def _release(self) -> None:
        self._drop_steps()
        if self._trainer is not None:
            self._trainer.accumulate_grad_batches = self._trainer_accumulation
            del self._trainer._data_connector._prepare_dataloader
            self._trainer = None

    def teardown(self) -> None:
        self._release()
        super().teardown()

    def model_to_device(self) -> None:
        """A program copies the weights when it is compiled."""

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        batch = self.precision_plugin.convert_input(batch)  # which Lightning 2.0 leaves to us
        return super().batch_to_device(batch, device, dataloader_idx)

    def _prepare_dataloader(self, loader: Any, shuffle: bool, mode: Any) -> Any:
        if mode == "train":
            self._follow_accumulation(loader)
        if isinstance(loader, poptorch.DataLoader) or not isinstance(
            loader, torch.utils.data.DataLoader
        ):
            return loader
        connector, training = self._trainer._data_connector, mode == "train"
        loader = type(connector)._prepare_dataloader(connector, loader, shuffle, mode)
        result = _loaders.converted(loader, self._options_for(training), training)
        if mode == "predict" and result is not loader and result.batch_sampler is not None:
            wrapper = self._from_lightning("overrides.distributed")._IndexBatchSamplerWrapper
            vars(result)["batch_sampler"] = wrapper(result.batch_sampler)
        return result

    # Steps.

    @property
    def poptorch_models(self) -> Mapping[Any, poptorch.PoplarExecutor]:
        """The executor of each stage, from set-up to teardown. It is that of the first loader."""
        if self._trainer is None:
            return {}
        function = self._trainer.state.fn.value
        names = ("train", "validate", "sanity_check") if function == "fit" else (function,)
        stages = list(map(self._from_lightning("trainer.states").RunningStage, names))
        return Executors(stages, lambda name: self._compiled(name, (), False))

    def _compiled(self, name: str, loader_index: tuple[int, ...], whole: bool) -> CompiledStep:
        """With `whole`, the step does not cut its batch."""
        key, training = (name, sum(loader_index), whole), name == "training_step"
        if key not in self._steps:
            options = self._options_for(training).clone()
            if whole:
                options.set(device_iterations=1, replication_factor=1, input_group_size=1)
                options.outputMode(poptorch.OutputMode.All)
            if self.autoreport:
                options.enableProfiling(self.autoreport_dir)
            optimizer = self.optimizers[0] if training else None
            self._steps[key] = CompiledStep(self.lightning_module, name, options, optimizer)
        return self._steps[key]

    def training_step(self, batch: Any, *indices: int) -> Any:
        if self._trainer.fit_loop._skip_backward:
            output = self._update_statistics(batch, *indices)
        else:
            output = self._train(batch, *indices)
        if isinstance(output, Mapping):
            return {**output, "loss": output["loss"].mean()}
        return output.mean()

    def _train(self, batch: Any, *indices: int) -> Any:
        step = self._compiled("training_step", (), False)
        step.executor.setOptimizer(self.optimizers[0])  # a scheduler may have changed it
        if self._training is None or not step.executor.isCompiled():
            step.compile(batch, *indices)
            _checkpoints.resume(step.executor, self._resumed)
            self._training = step
        return step(batch, *indices)

    def _update_statistics(self, batch: Any, *indices: int) -> Any:
        """StochasticWeightAveraging ends with an epoch that trains nothing."""
        key = ("statistics",)
        if key not in self._steps:
            options = self.training_opts.clone()
            steps = options.device_iterations * options.Training.gradient_accumulation
            options.set(device_iterations=steps)
            options.Training.gradientAccumulation(1)
            options.Training.setAutomaticLossScaling(False)
            self._steps[key] = CompiledStep(self.lightning_module, "training_step", options)
        output = self._steps[key](batch, *indices)
        self._steps[key].executor.copyWeightsToHost()
        return output

    def _infer(self, name: str, batch: Any, *indices: int) -> Any:
        whole = not divides(batch, _loaders.micro_batches(self.inference_opts))
        return self._compiled(name, indices[1:], whole)(batch, *indices)

    def validation_step(self, *args: Any) -> Any:
        return self._infer("validation_step", *args)

    def test_step(self, *args: Any) -> Any:
        return self._infer("test_step", *args)

    def predict_step(self, *args: Any) -> Any:
        return self._infer("predict_step", *args)

    # Checkpoints.

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # Lightning may have wrapped it
        self._keep_run_state()
        return optimizer.state_dict() | {_checkpoints.RUN: self._resumed}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        state = checkpoint["optimizer_states"][0]
        _checkpoints.load(self.optimizers[0], state)
        self._resumed = state.get(_checkpoints.RUN, {})

    # Lightning's ranks are the job's processes. Replicas are inside each.

    @property
    def global_rank(self) -> int:
        return popdist.getInstanceIndex()

    @property
    def local_rank(self) -> int:
        return popdist.getLocalInstanceIndex()

    @property
    def world_size(self) -> int:
        return popdist.getNumInstances()

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        how = getattr(reduce_op, "name", reduce_op or "sum").lower().replace("avg", "mean")
        return job.reduced(tensor, how) if isinstance(tensor, torch.Tensor) else tensor

    def barrier(self, name: str | None = None) -> None:
        job.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return job.broadcast_object(obj, src)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        return torch.stack(job.gathered(tensor)) if self.is_distributed else tensor


class IPUPlugin(IPUStrategy):
    """The oldest spelling. Values that were given to the Trainer overrule its options."""

    def __init__(self, device_iterations: int = 1, *args: Any, **kwargs: Any) -> None:
        super().__init__(None, device_iterations, *args, **kwargs)

    def _reconcile_options(self) -> None:
        super()._reconcile_options()
        count = self._device_count()
        for training in (True, False) if "devices" in self._trainer_arguments else ():
            self._overrule(training, "replicationFactor", count, f"the Trainer has ipus={count}")
        if "accumulate_grad_batches" in self._trainer_arguments:
            reason = f"the Trainer has accumulate_grad_batches={self._accumulation}"
            self._overrule(True, "gradientAccumulation", self._accumulation, reason)
