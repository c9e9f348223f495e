"""Lightning's Trainer on virtual IPUs, against the same Trainer on the CPU."""

import copy
import pickle
import subprocess
import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.accelerators import IPUAccelerator
from lightning.pytorch.plugins import IPUPlugin, IPUPrecisionPlugin
from lightning.pytorch.strategies import IPUStrategy
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import lightning_graphcore
import poptorch
import tremula
from lightning_graphcore.utils import _LightningModuleWrapperBase
from lightning_models import Model, StandaloneModel, data, trainer
from support import assert_same_state, options

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|ambiguous collection|no `val_dataloader`|exists and|Be aware)"
)


@pytest.mark.parametrize(
    ("devices", "samples", "settings"),
    [
        (1, 45, {}),
        (2, 44, {}),
        (1, 48, {"accumulate_grad_batches": 3}),
        (2, 48, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (1, 48, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}),
    ],
)
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_a_fit_equals_the_cpus(devices, samples, settings, optimizer):
    model = Model(optimizer)
    reference = copy.deepcopy(model)
    ours, theirs = trainer(accelerator="ipu", devices=devices, **settings), trainer(**settings)
    ours.fit(model, DataLoader(data(samples), 4), DataLoader(data(23), 4))
    theirs.fit(reference, DataLoader(data(samples), 4 * devices), DataLoader(data(23), 4))
    assert_same_state(model, reference, 1e-4)
    assert ours.global_step == theirs.global_step
    assert ours.accumulate_grad_batches == theirs.accumulate_grad_batches
    for name in ("loss_epoch", "val_loss"):
        assert_close(ours.callback_metrics[name], theirs.callback_metrics[name])
    assert type(model) is Model


@pytest.mark.parametrize("samples", [23, 24, 37])
def test_evaluation_sees_every_sample_once(samples):
    model, loaders = Model(), [DataLoader(data(samples), 4), DataLoader(data(5), 2)]
    ours = trainer(strategy=IPUStrategy(device_iterations=3), devices=2)
    for stage in ("validate", "test"):
        got, want = (getattr(t, stage)(model, loaders, verbose=False) for t in (ours, trainer()))
        assert_close(got, want, rtol=1e-5, atol=1e-6)
    assert_close(torch.cat(ours.predict(model, loaders[0])), model.net(data(samples).tensors[0]))


def test_samples_that_training_leaves_out_are_reported():
    with pytest.warns(UserWarning, match="leaves out 8 of 48 samples"):
        trainer(strategy=IPUStrategy(device_iterations=5)).fit(Model(), DataLoader(data(), 4))


def test_metrics_and_collected_outputs_follow_each_step():
    class Measured(Model):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.others = torchmetrics.MetricCollection({"mse": torchmetrics.MeanSquaredError()})
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            scores = self.net(batch[0])
            self.accuracy.update(scores, batch[1])
            self.log("accuracy", self.accuracy)
            self.log_dict(self.others(scores, batch[0][:, :3].clone()))
            self.outputs.append({"mean": scores.mean(), "scores": scores})

    model, loader = Measured(), DataLoader(data(22), 4)
    reference = copy.deepcopy(model)
    got = trainer(accelerator="ipu", devices=3).validate(model, loader, verbose=False)
    want = trainer().validate(reference, loader, verbose=False)
    assert_close(got, want, rtol=1e-5, atol=1e-6)
    assert_close(model.outputs, reference.outputs)
    model.validation_step = lambda batch, batch_idx: 1 - model.accuracy(batch[0][:, :3], batch[1])
    with pytest.raises(poptorch.Error, match=r"torchmetrics.functional.*test_lightning.py"):
        trainer(accelerator="ipu").validate(model, loader)


def test_what_changes_around_each_step_causes_no_compilation(tmp_path):
    captures = []

    class Busy(Model):
        def __init__(self):
            super().__init__()
            self.outputs, self.batches_seen, self.count = [], [], 0

        def training_step(self, batch, batch_idx):
            captures.append((self.logger.name, self.trainer.progress_bar_callback.is_enabled))
            self.outputs.append((loss := super().training_step(batch, batch_idx)).detach())
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.batches_seen.append(batch_idx)
            self.count += 1

    logger = pl.loggers.CSVLogger(tmp_path)
    fitter = trainer(
        accelerator="ipu", logger=logger, log_every_n_steps=1, enable_progress_bar=True
    )
    fitter.fit(model := Busy(), DataLoader(data(12), 4))
    assert (len(captures), len(model.outputs), model.count) == (1, 6, 6)


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [("Adam", 32), ("SGD", 32), ("RMSprop", 32), ("LAMB", 32), ("Adam", 16), ("Adam", "16-mixed")],
)
def test_a_resumed_fit_equals_an_unbroken_one(optimizer, precision, tmp_path):
    whole, loader = Model(optimizer, dropout=0.3), DataLoader(data(), 4)
    settings = {"accelerator": "ipu", "precision": precision}
    keep = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", monitor="loss_epoch", save_top_k=-1)
    trainer(**settings, enable_checkpointing=True, callbacks=keep).fit(whole, loader)
    assert len({score.item() for score in keep.best_k_models.values()}) == 2
    resumed = Model(optimizer, dropout=0.3)
    trainer(**settings).fit(resumed, loader, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_same_state(resumed, whole, 0)


@pytest.mark.parametrize(("first", "second"), [("ipu", "cpu"), ("cpu", "ipu")])
@pytest.mark.parametrize("optimizer", ["Adam", "SGD", "RMSprop"])
def test_checkpoints_move_between_devices(first, second, optimizer, tmp_path):
    model, loader = Model(optimizer), DataLoader(data(), 8)
    reference = copy.deepcopy(model)
    trainer().fit(reference, loader)
    started = trainer(accelerator=first, max_epochs=1)
    started.fit(model, loader)
    started.save_checkpoint(tmp_path / "last.ckpt")
    trainer(accelerator=second).fit(
        model := Model(optimizer), loader, ckpt_path=tmp_path / "last.ckpt"
    )
    assert_same_state(model, reference, 1e-4)


@pytest.mark.parametrize(
    ("precision", "weights", "inputs"),
    [
        (16, torch.float16, torch.float16),
        ("16-mixed", torch.float32, torch.float16),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("bf16-mixed", torch.float32, torch.bfloat16),
        (64, torch.float64, torch.float64),
    ],
)
def test_precision(precision, weights, inputs):
    seen = set()

    class Watched(Model):
        def training_step(self, batch, batch_idx):
            seen.add((self.net[0].weight.dtype, batch[0].dtype, self.net(batch[0]).dtype))
            return super().training_step(batch, batch_idx)

    model, loader = Watched(), DataLoader(data(), 4)
    reference = Model()
    reference.load_state_dict(model.state_dict())
    ours = trainer(accelerator="ipu", precision=precision)
    ours.fit(model, loader)
    trainer().fit(reference, loader)
    assert seen == {(weights, inputs, inputs)}
    assert isinstance(ours.precision_plugin, IPUPrecisionPlugin)
    assert_same_state(model.float(), reference, 0.02)


def test_a_strategys_options_overrule_the_trainer():
    training, inference = options(3, 2, 4), options(replicas=7)
    strategy, factors = IPUStrategy(training_opts=training, inference_opts=inference), {}
    assert strategy.replication_factor == 4

    def note(trainer, *_):
        factors[trainer.state.stage.value] = trainer.strategy.replication_factor

    callback = pl.callbacks.LambdaCallback(on_train_batch_start=note, on_validation_start=note)
    ours = trainer(accelerator="ipu", devices=2, strategy=strategy, callbacks=callback)
    ours.fit(Model(), DataLoader(data(), 2), DataLoader(data(), 2))
    assert factors == {"sanity_check": 7, "train": 4, "validate": 7}
    assert isinstance(ours.accelerator, IPUAccelerator) and ours.num_devices == 2
    assert strategy.training_opts is training and strategy.inference_opts is inference
    for loader, expected in ((ours.train_dataloader, training), (ours.val_dataloaders, inference)):
        assert isinstance(loader, poptorch.DataLoader) and loader.options is expected
        assert not isinstance(loader.sampler, DistributedSampler)


def test_a_poptorch_loader_is_kept():
    loader, model = poptorch.DataLoader(options(2), data(), 4), Model()
    ours = trainer(accelerator="ipu", devices=2)
    ours.fit(model, loader)
    assert ours.train_dataloader is loader and ours.strategy.replication_factor == 2
    assert [len(part) for part in ours.predict(model, loader)] == [8] * 6


def test_with_the_oldest_spelling_the_trainers_values_win():
    plugin = IPUPlugin(training_opts=options(2, 2), inference_opts=options(4, 4))
    ours = trainer(ipus=2, accumulate_grad_batches=1, plugins=plugin)
    with pytest.warns(UserWarning) as caught:
        ours.fit(Model(), DataLoader(data(), 2))
    assert sum("_opts has" in str(warning.message) for warning in caught) == 4
    assert ours.strategy is plugin and isinstance(plugin, IPUStrategy)
    for opts, iterations in ((plugin.training_opts, 2), (plugin.inference_opts, 4)):
        assert opts.device_iterations == iterations
        assert (opts.replication_factor, opts.Training.gradient_accumulation) == (2, 1)

    plugin = IPUPlugin(training_opts=(training := options(2, 2, 2)))
    trainer(plugins=[plugin]).fit(Model(), DataLoader(data(), 2))
    assert plugin.training_opts is training


@pytest.mark.parametrize(("lightning", "kind"), [(pl, Model), (pytorch_lightning, StandaloneModel)])
def test_lightning_graphcore_serves_both_packages(lightning, kind):
    model, loader = kind(), DataLoader(data(), 4)
    reference = copy.deepcopy(model)
    trainer(lightning).fit(reference, DataLoader(data(), 8))
    strategy = lightning_graphcore.IPUStrategy()
    parts = {"accelerator": lightning_graphcore.IPUAccelerator(), "strategy": strategy}
    ours = trainer(
        lightning, devices=2, plugins=lightning_graphcore.IPUPrecision("32-true"), **parts
    )
    ours.fit(model, loader)
    assert_same_state(model, reference, 1e-4)
    assert isinstance(ours.strategy, lightning.strategies.IPUStrategy)
    assert pickle.loads(pickle.dumps(trainer(lightning, ipus=3))).num_devices == 3
    assert trainer(lightning, strategy=strategy, devices=4).strategy.replication_factor == 4


def test_no_import_is_needed_and_other_trainers_are_left_alone():
    script = """
import sys, pytorch_lightning as pl
assert type(pl.Trainer(accelerator="auto").accelerator).__name__ != "IPUAccelerator"
assert "tremula" not in sys.modules
assert pl.Trainer(accelerator="ipu", devices=2).strategy.replication_factor == 2
from pytorch_lightning.strategies.ipu import IPUStrategy
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_refusals():
    with pytest.raises(ValueError, match="strategy='ddp'"):
        trainer(accelerator="ipu", strategy="ddp")
    with pytest.raises(ValueError, match="devices=-1"):
        trainer(accelerator="ipu", devices=-1)
    with pytest.raises(ValueError, match="precision=8"):
        trainer(accelerator="ipu", precision=8)
    model, loader = Model(), DataLoader(data(), 4)
    model.automatic_optimization = False
    with pytest.raises(Exception, match="automatic optimization"):
        trainer(accelerator="ipu").fit(model, loader)
    model = Model()
    model.training_step = lambda batch, batch_idx: None
    with pytest.raises(poptorch.Error, match="cannot skip"):
        trainer(accelerator="ipu").fit(model, loader)


@pytest.mark.parametrize("settings", [{}, {"detect_anomaly": True}])
def test_a_marked_loss_may_be_returned_detached(settings):
    class Marked(Model):
        def training_step(self, batch, batch_idx):
            assert self.device == batch[0].device
            loss = poptorch.identity_loss(self.net(batch[0].to(self.device)).square(), "mean")
            return {"loss": loss.detach() if loss.is_ipu else loss}

    model, loader = Marked(), DataLoader(data(), 8)
    reference = copy.deepcopy(model)
    trainer(accelerator="ipu", **settings).fit(model, loader)
    trainer().fit(reference, loader)
    assert_same_state(model, reference, 1e-4)


def test_the_strategy_has_the_executor_of_each_stage():
    executors, calls = {}, {}

    def before(trainer, _):
        models = trainer.strategy.poptorch_models
        assert list(models) == ["train", "validate", "sanity_check"] and "test" not in models
        executors.update(models)

    def after(*_):
        calls.update({stage: tremula.inspect(x).compilations for stage, x in executors.items()})

    look = pl.callbacks.LambdaCallback(on_train_start=before, on_train_end=after)
    ours = trainer(accelerator="ipu", accumulate_grad_batches=2, callbacks=look)
    ours.fit(Model(), DataLoader(data(), 4), DataLoader(data(), 4))
    assert calls == {"train": 1, "validate": 1, "sanity_check": 1}
    assert executors["train"].options.Training.toDict()["gradient_accumulation"] == 2


def test_graphcores_wrapper_runs_the_step_of_the_stage():
    wrapper = _LightningModuleWrapperBase(model := Model())
    model.forward, model.test_step = (lambda: "forward"), (lambda: "test")
    assert wrapper() == "forward"
    model.trainer = trainer()
    model.trainer.testing = True
    assert wrapper() == "test"
