import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import poptorch
import tremula
from exported_models import Labelled, Parts, batch, plain_layer, trainer
from poptorch._step import captures
from support import Function, assert_same_state, infer, linear_batch, linear_model, options

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def saved(tmp_path):
    original = trainer()
    original(*batch())
    original.save(path := tmp_path / "new" / "model.bin")
    return original, path


def test_training_goes_on_exactly_from_the_stored_graph(saved, monkeypatch):
    original, path = saved
    monkeypatch.setattr(captures, "capture", lambda *_: pytest.fail("captured again"))
    loaded = poptorch.load(path)
    for _ in range(2):
        assert_close(loaded(*batch()), original(*batch()), rtol=0, atol=0)
    assert_same_state(loaded.model, original.model, 0)
    assert_close(loaded.getAnchoredTensor("bias"), original.getAnchoredTensor("bias"))


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = torch.ones(2)

    def forward(self, x):
        return x * self.mask


def test_a_loaded_model_follows_its_plain_tensors(tmp_path):
    poptorch.inferenceModel(Masked()).compileAndExport(tmp_path, x := torch.ones(2))
    (loaded := poptorch.load(tmp_path)).mask[0] = 0
    assert loaded(x).tolist() == [0, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_export_resumes_and_converts(version, tmp_path):
    poptorch.load(DATA / f"version_{version}.poptorch").save(tmp_path)
    loaded = poptorch.load(tmp_path)
    expected = json.loads((DATA / f"version_{version}.json").read_text())
    expected = expected if version == 1 else expected["poptorch"]
    assert_close(
        [loaded(*batch())["loss"].tolist() for _ in expected], expected, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_pickle_brings_back_our_classes(version):
    """The last release that wrote each version stored these, after two steps."""
    loaded = poptorch.load(DATA / f"version_{version}_parts.poptorch")
    expected = json.loads((DATA / f"version_{version}_parts.json").read_text())
    assert_close([loaded(Labelled(*batch())).item() for _ in expected], expected, rtol=1e-4, atol=0)
    kept = loaded.model.kept
    assert list(map(type, kept)) == list(map(type, Parts().kept))
    assert [x.state_dict()["param_groups"][0]["lr"] for x in kept[:5]] == [0.5] * 5
    assert kept[5].clone().toDict()["device_iterations"] == 3


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_export_without_its_model_opens(version):
    path, layer, x = DATA / f"version_{version}_bare.poptorch", plain_layer(), batch()[0]
    (executor := poptorch.inferenceModel(layer)).loadExecutable(path)
    assert executor.isCompiled()
    assert_close(executor(x), layer(x))
    if version > 1:
        assert_close(tremula.load(path)(x)["output"], layer(x))


def test_an_offline_target_exports_but_does_not_run(tmp_path):
    model, data = linear_model(), linear_batch()
    offline = poptorch.inferenceModel(model, options().useOfflineIpuTarget())
    offline.compileAndExport(tmp_path, *data)
    with pytest.raises(AssertionError, match="offline"):
        offline(*data)
    assert os.listdir(tmp_path) == ["model.poptorch"]
    assert_close(poptorch.load(tmp_path)(*data), model(*data))
    assert_close(
        poptorch.load(tmp_path, lambda opts: opts.deviceIterations(2))(*data)[0], model(*data)[0]
    )


def test_without_the_model_nothing_is_pickled(tmp_path):
    path, data, other = tmp_path / "file", linear_batch(), linear_model()
    poptorch.inferenceModel(linear_model()).compileAndExport(path, *data, export_model=False)
    assert "module.pickle" not in zipfile.ZipFile(path).namelist()
    with pytest.raises(AssertionError, match="loadExecutable"):
        poptorch.load(path)
    with pytest.raises(poptorch.Error, match="training=False"):
        poptorch.trainingModel(linear_model()).loadExecutable(path)
    (model := poptorch.inferenceModel(other)).loadExecutable(path)
    assert model.isCompiled()
    assert_close(model(*data), other(*data))


def test_a_cpu_op_travels_with_the_model(tmp_path):
    poptorch.inferenceModel(Function(poptorch.CPU(torch.cos, "cos"))).compileAndExport(
        tmp_path, torch.ones(2)
    )
    assert poptorch.load(tmp_path)(torch.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    "damage",
    [lambda d: d[: len(d) // 2], lambda d: d.replace(b"contract", b"contrakt"), lambda d: b""],
)
def test_damage_is_noticed(saved, damage):
    path = saved[1]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(poptorch.Error, match="damaged"):
        poptorch.load(path)


def test_a_later_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr("manifest.json", '{"format": "tremula-export", "version": 999}')
    with pytest.raises(AssertionError, match="Upgrade"):
        poptorch.load(tmp_path / "file")


def test_a_failed_save_leaves_the_old_file(saved):
    original, path = saved
    before, original.model.unpicklable = path.read_bytes(), lambda: None
    with pytest.raises(poptorch.Error, match="cannot be pickled"):
        original.save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.engine_only
def test_the_cache_has_a_file_for_each_program_and_survives_damage(tmp_path):
    def run(function):
        return infer(function, torch.ones(3), opts=options().enableExecutableCaching(tmp_path))

    run(torch.exp)
    (entry,) = tmp_path.glob("*.kernels")
    written, contents = entry.stat().st_ino, entry.read_bytes()
    assert_close(run(torch.exp), torch.ones(3).exp())
    assert entry.stat().st_ino == written
    entry.write_bytes(contents[:-9] + b"x" * 9)
    assert_close(run(torch.exp), torch.ones(3).exp())
    assert entry.read_bytes() == contents
    run(torch.log)
    assert len(list(tmp_path.glob("*.kernels"))) == 2


def test_saving_keeps_a_files_mode_and_the_link_to_it(saved):
    original, path = saved
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    original.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
