"""A step sees the trainer's counters as it does on the CPU, without compiling at each step."""

import copy
import math

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import tremula
from lightning_models import Model, data, trainer
from support import assert_same_state

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|ambiguous collection|no `val_dataloader`)"
)


class Weighted(Model):
    def __init__(self, factor):
        super().__init__("SGD")
        self.factor, self.history, self.by_stage = factor, [], {"train": []}

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1]) * self.factor(self, batch_idx)


def fitted(model, accelerator, validation=None, **settings):
    """The metrics after each batch, and the compilations of the training step."""
    metrics, compilations = [], []

    def note(trainer, *_):
        metrics.append(dict(trainer.callback_metrics))
        if accelerator == "ipu":
            executor = trainer.strategy.poptorch_models["train"]
            compilations.append(tremula.inspect(executor).compilations)

    callback = pl.callbacks.LambdaCallback(on_train_batch_end=note)
    fitter = trainer(accelerator=accelerator, max_epochs=3, callbacks=callback, **settings)
    fitter.fit(model, DataLoader(data(16), 4), validation)
    return metrics, max(compilations, default=None)


def compilations_of_a_fit_like_the_cpus(model, **settings):
    reference = copy.deepcopy(model)
    metrics, compilations = fitted(model, "ipu", **settings)
    expected, _ = fitted(reference, "cpu", **settings)
    assert_close(metrics, expected[:: settings.get("accumulate_grad_batches", 1)])
    assert_same_state(model, reference, 1e-5)
    assert_close([model.history, model.by_stage], [reference.history, reference.by_stage])
    return compilations


def progress(module, index):
    trainer = module.trainer
    return (module.current_epoch + index / trainer.num_training_batches) / trainer.max_epochs


def logs(module, index):
    module.log("epoch_number", float(module.current_epoch))
    module.log_dict({"index": index + 0.5, "lr": module.optimizers().param_groups[0]["lr"]})
    module.log("scheduled", module.lr_schedulers().get_last_lr()[0])
    return 1


def appends(module, index):
    module.history.append((index, module.global_step))
    module.by_stage["train"].append(module.net[0].bias.detach().sum())
    return 1


def reads_its_list(module, _):
    module.history.append(module.net[0].bias.detach().sum())
    return 1 / len(module.history)


FACTORS = {
    "warm-up": (lambda m, _: min(1, m.global_step / 4), 1),
    "decay": (lambda m, _: math.cos(m.global_step / m.trainer.estimated_stepping_batches), 1),
    "progress": (progress, 1),
    "the loop's count": (lambda m, _: 0.9**m.trainer.fit_loop.total_batch_idx, 1),
    "learning rate": (lambda m, _: 10 * m.trainer.optimizers[0].param_groups[0]["lr"], 1),
    "from an epoch on": (lambda m, _: 2 if m.current_epoch >= 1 else 0.5, 2),
    "every other batch": (lambda _, index: 1 if index % 2 else 0.5, 2),
    "last batch": (lambda m, _: 2 if m.trainer.is_last_batch else 1, 2),
    "logs": (logs, 1),
    "appends": (appends, 1),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_loss_that_depends_on_counters(name):
    factor, compilations = FACTORS[name]
    assert compilations_of_a_fit_like_the_cpus(Weighted(factor)) <= compilations


def test_a_step_may_read_the_list_that_it_appends_to():
    compilations_of_a_fit_like_the_cpus(Weighted(reads_its_list))


def test_the_global_step_counts_updates():
    model = Weighted(FACTORS["warm-up"][0])
    assert compilations_of_a_fit_like_the_cpus(model, accumulate_grad_batches=2) == 1


def test_the_batch_index_is_a_tensor_for_a_step_that_needs_an_ipus():
    def factor(module, index):
        if not module.net[0].weight.is_ipu:
            index = torch.tensor([index])
        return torch.where(index % 2 == 0, index.float(), 0.5)[0]

    assert compilations_of_a_fit_like_the_cpus(Weighted(factor)) == 1


def test_a_step_collects_the_results_of_a_metric():
    def factor(module, _):
        module.history.append({"mean": module.mean(module.net[0].bias.detach())})
        return 1

    model = Weighted(factor)
    model.mean = torchmetrics.MeanMetric()
    for _ in range(2):  # the second fit finds the list filled
        assert compilations_of_a_fit_like_the_cpus(model) == 1


def test_validation_knows_the_sanity_check_and_the_epoch():
    class Validated(Weighted):
        def validation_step(self, batch, batch_idx):
            if not self.trainer.sanity_checking:
                self.history.append(self.net(batch[0]).mean() + self.current_epoch + batch_idx)

    model = Validated(lambda *_: 1)
    compilations_of_a_fit_like_the_cpus(model, validation=DataLoader(data(8), 4))
    assert len(model.history) == 6
