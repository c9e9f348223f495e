"""The import hook beside releases of Lightning that have IPU classes of their own."""

import sys
import types

import lightning.pytorch as pl
import pytest
from torch.utils.data import DataLoader

import lightning_graphcore
import tremula_hooks.lightning
from lightning_models import Model, data, trainer
from support import assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|no `val_dataloader`)")


class IPUPlugin:
    pass


@pytest.fixture
def release_1_4(monkeypatch):
    """It has no strategies, and its Trainer reads a flag to pick IPUs or to warn of them."""
    flags = types.SimpleNamespace(_IPU_AVAILABLE=True)
    monkeypatch.setitem(sys.modules, "old_lightning.trainer.trainer", flags)

    class Trainer:
        def __init__(self, **arguments):
            self.sees_ipus, self.arguments = flags._IPU_AVAILABLE, arguments

    lightning = types.SimpleNamespace(
        __name__="old_lightning",
        __version__="1.4.9",
        Trainer=Trainer,
        accelerators=types.SimpleNamespace(IPUAccelerator=object),
        plugins=types.SimpleNamespace(IPUPlugin=IPUPlugin),
    )
    tremula_hooks.lightning.extend(lightning)
    return lightning


def test_release_1_4_keeps_its_classes_and_sees_ipus_only_on_request(release_1_4):
    assert release_1_4.plugins.IPUPlugin is IPUPlugin
    for arguments in ({"ipus": 2}, {"plugins": IPUPlugin()}, {"plugins": [IPUPlugin()]}):
        made = release_1_4.Trainer(**arguments)
        assert made.sees_ipus and made.arguments == arguments
    assert not release_1_4.Trainer(accelerator="auto").sees_ipus
    with pytest.raises(ValueError, match=r"needs Lightning 2, and this is 1\.4\.9"):
        release_1_4.Trainer(plugins=lightning_graphcore.IPUStrategy())


def test_release_2_0_takes_the_classes_of_lightning_graphcore(monkeypatch):
    class IPUAccelerator(pl.accelerators.CPUAccelerator):
        pass

    monkeypatch.setattr(pl.Trainer, "__init__", pl.Trainer.__init__.__wrapped__)
    monkeypatch.setitem(vars(pl.accelerators), "IPUAccelerator", IPUAccelerator)
    tremula_hooks.lightning.extend(pl)
    reference = Model()
    (model := Model()).load_state_dict(reference.state_dict())
    trainer().fit(reference, DataLoader(data(), 8))
    strategy = lightning_graphcore.IPUStrategy()
    ours = trainer(accelerator=IPUAccelerator(), strategy=strategy, devices=2)
    ours.fit(model, DataLoader(data(), 4))
    assert ours.strategy is strategy
    assert_same_state(model, reference, 1e-4)
