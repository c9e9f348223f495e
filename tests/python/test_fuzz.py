"""Quick slices by default. FUZZ_CASES=first:end runs others; scripts/fuzz runs many."""

import contextlib
import copy
import hashlib
import json
import os
import random
import re
import zipfile

import pytest
import torch
from torch.utils import _pytree as pytree

import executor_sequences
import poptorch
from exported_models import batch, trainer
from random_models import random_case
from support import EagerTrainer, joined

TOLERANCE = 2e-5  # of a tensor's largest element, or of 1


def cases(quick):
    return range(*map(int, os.environ.get("FUZZ_CASES", f"0:{quick}").split(":")))


def in_eager(case, nudge=0.0):
    """Each call's outputs, and the last state. `nudge` stands in for other rounding."""
    model = copy.deepcopy(case.model)
    for layer in model.net if nudge else ():
        layer.register_forward_hook(lambda _, __, x: x * (1 + nudge * torch.randn_like(x)))
    if case.make_optimizer:
        call = EagerTrainer(model, case.make_optimizer(model), *case.counts, case.mean)
    else:
        call = EagerTrainer(model, None, *case.counts)
    return [joined(call(*data)) for data in case.batches], model.state_dict()


def in_tremula(case):
    model = copy.deepcopy(case.model)
    for start, ipu in case.blocks.items():
        poptorch.BeginBlock(model.net[start], ipu_id=ipu)
    if case.make_optimizer:
        call = poptorch.trainingModel(model, case.opts, case.make_optimizer(model))
    else:
        call = poptorch.inferenceModel(model, case.opts)
    outputs = [call(*data) for data in case.batches]
    call.copyWeightsToHost()
    return outputs, model.state_dict()


def distance(got, wanted):
    pairs = list(zip(pytree.tree_leaves(got), pytree.tree_leaves(wanted), strict=True))
    assert [(a.shape, a.dtype) for a, _ in pairs] == [(b.shape, b.dtype) for _, b in pairs]
    return float(
        torch.stack([(a - b).abs().max() / b.abs().max().clamp(1) for a, b in pairs]).max()
    )


@pytest.mark.parametrize("seed", cases(24))
def test_a_random_model_equals_eager(seed, monkeypatch):
    case = random_case(seed)
    for name, value in case.environment.items():
        monkeypatch.setenv(name, value)
    wanted = in_eager(case)
    error = distance(in_tremula(case), wanted)
    # At a kink, as of ReLU, eager itself is not steady. Then its own spread is the measure.
    assert error < TOLERANCE or any(
        error < 4 * distance(in_eager(case, 3e-7), wanted) for _ in range(30)
    ), (error, case.counts, case.environment, case.blocks, case.model)


@pytest.mark.parametrize("seed", range(30))
def test_executors_follow_a_random_sequence_of_changes(seed):
    executor_sequences.check_sequence(seed)


ODD_VALUES = (None, -1, 0, 2**70, 1.5, "", "x", "float64", [], [[]], {}, {"a": 1}, True)


def damaged_json(value, r):
    """With one part, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or r.random() < 0.1:
        return r.choice(ODD_VALUES)
    value = copy.copy(value)
    key = r.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if r.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(value[key], r)
    return value


def damaged_bytes(data, r):
    at, other = r.randrange(len(data)), r.randrange(len(data))
    edits = b"", data[at + r.randint(1, 9) :], r.randbytes(1) + data[at + 1 :]
    return data[:at] + r.choice([*edits, data[other : other + 9] + data[at:]])


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    path, original = tmp_path_factory.mktemp("export") / "model", trainer()
    original.compileAndExport(path, *batch())
    return path, original(*batch())["loss"]


@pytest.mark.parametrize("seed", cases(3))
def test_a_damaged_export_is_refused_or_unharmed(seed, export, tmp_path):
    r, (whole, loss) = random.Random(seed), export
    for _ in range(20):
        (path := tmp_path / "model").write_bytes(damaged_bytes(whole.read_bytes(), r))
        with contextlib.suppress(poptorch.Error):
            assert torch.equal(poptorch.load(path)(*batch())["loss"], loss)


@pytest.mark.parametrize("seed", cases(3))
def test_an_edited_export_with_fresh_checksums_loads_or_gets_an_error(seed, export, tmp_path):
    r = random.Random(seed)
    with zipfile.ZipFile(export[0]) as archive:
        whole = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(10):
        members = dict(whole)
        name = r.choice(
            ["program.json", "executor.json", "manifest.json", "graph.txt", "call.json"]
            + [name for name in members if name.endswith(".safetensors")]
        )
        if name.endswith(".json"):
            members[name] = json.dumps(damaged_json(json.loads(members[name]), r)).encode()
        else:
            members[name] = damaged_bytes(members[name], r)
        if name != "manifest.json":
            manifest = json.loads(members["manifest.json"])
            manifest["sha256"][name] = hashlib.sha256(members[name]).hexdigest()
            members["manifest.json"] = json.dumps(manifest)
        with zipfile.ZipFile(path := tmp_path / "model", "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
        try:
            assert poptorch.load(path).isCompiled()
        except (poptorch.Error, AssertionError) as error:
            assert re.search(r"\(at .*\.py:\d+\)$", str(error))


OPTION_LINES = b"""deviceIterations(3)
Training.gradientAccumulation(4)  # a comment
setExecutionStrategy(poptorch.PipelinedExecution(poptorch.Stage("a").ipu(1), "b"))
outputMode(poptorch.OutputMode.EveryN, 2)
Precision.setPartialsType(torch.half)
TensorLocations.setWeightLocation(TensorLocationSettings().useOnChipStorage(False))
setAvailableMemoryProportion({"IPU0": 0.5})
_Popart.set("autoRecomputation", int(popart.RecomputationType.Standard))
"""


@pytest.mark.parametrize("seed", cases(3))
def test_a_damaged_file_of_options_applies_or_changes_nothing(seed, tmp_path):
    r, path = random.Random(seed), tmp_path / "options"
    path.write_bytes(OPTION_LINES)
    assert poptorch.Options().loadFromFile(path).device_iterations == 3
    for _ in range(200):
        path.write_bytes(damaged_bytes(OPTION_LINES, r))
        opts = poptorch.Options().deviceIterations(7)
        try:
            opts.loadFromFile(path)
        except poptorch.ConfigFileError as error:
            assert str(path) in str(error)
            assert opts.device_iterations == 7
        else:
            assert opts.clone()._describe() == opts._describe()
