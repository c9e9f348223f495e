"""A save gives a file that opens, or an error that leaves the older file as it was."""

import contextlib
import os
import resource
import signal
import zipfile

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
import tremula
from tremula.core import archive

X = torch.ones(1, 64)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture(params=["tremula.export", "the engine", "poptorch"])
def save(request, tmp_path_factory):
    """Each of the writers, for the same layer."""
    torch.manual_seed(0)
    layer = nn.Linear(64, 64).requires_grad_(False)

    def save(path):
        if request.param == "tremula.export":
            tremula.export(layer, path, X)
        elif request.param == "the engine":
            loaded.save(path)
        else:
            executor.save(path)

    tremula.export(layer, first := tmp_path_factory.mktemp("first") / "model", X)
    loaded, executor = tremula.load(first), poptorch.inferenceModel(layer)
    save.expected = executor(X)
    return save


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextlib.contextmanager
def unchanged(path):
    before = path.read_bytes()
    yield
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_zip64_opens(save, path, monkeypatch):
    """From this limit on, 2 GiB by default, Python writes sizes and offsets in 64 bits."""
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    save(path)
    assert_close(tremula.load(path)(X)["output"], save.expected)


def test_a_full_disk(save, path):
    save(path)
    for room in 100, path.stat().st_size // 2, path.stat().st_size - 10:
        with unchanged(path), pytest.raises(poptorch.Error, match="too large"), room_for(room):
            save(path)


def test_the_longest_name_and_a_private_mode(save, tmp_path):
    (path := tmp_path / ("n" * 255)).touch(0o440)
    save(path)
    assert path.stat().st_mode & 0o777 == 0o440
    assert zipfile.ZipFile(path).testzip() is None
    assert_close(tremula.load(path)(X)["output"], save.expected)


def test_a_pipe_is_not_replaced(save, path):
    os.mkfifo(path)
    with pytest.raises(poptorch.Error, match="not a regular file"):
        save(path)
    assert path.is_fifo()


def test_an_interrupt(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    tremula.export(torch.sin, path, X)
    monkeypatch.setattr(os, "fsync", interrupt)
    with unchanged(path), pytest.raises(KeyboardInterrupt):
        tremula.export(torch.cos, path, X)


def test_what_the_engine_would_refuse_is_not_written(path):
    tremula.export(torch.sin, path, X)
    refusal = pytest.raises(poptorch.Error, match=r"would not open again \(it lacks its call")
    with unchanged(path), refusal, archive.writing(path) as writer:
        writer.add("call.txt", b"")


@pytest.mark.parametrize("name", ['a "quoted" \\ name', "größe\n重み", "#;{}%"])
def test_any_name_survives(name, path):
    state = {name: torch.arange(3.0)}
    tremula.export(lambda given: {name: given[name] + state[name]}, path, {name: torch.ones(3)})
    loaded = tremula.load(path)
    assert [x.tolist() for x in loaded(**{f"given.{name}": torch.ones(3)}).values()] == [[1, 2, 3]]
    assert f"state.{name}" in loaded.state_dict()


class Forwarding:
    """Unpickling asks it for `__setstate__` before it has `inner`, and so recurses for ever."""

    def __init__(self):
        self.inner = {}

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Unwilling:
    def __getstate__(self):
        raise ValueError("not this one")


class Redrawn:
    def __reduce__(self):
        return nn.Linear, (2, 2)


@pytest.mark.parametrize(
    ("part", "words"), [(Forwarding(), "not open again.*Recursion"), (Unwilling(), "not this one")]
)
def test_a_part_that_pickle_cannot_bring_back(part, words, path):
    executor = poptorch.inferenceModel(layer := nn.Linear(64, 2))
    executor.compileAndExport(path, X)
    layer.part = part
    with unchanged(path), pytest.raises(poptorch.Error, match=words):
        executor.save(path)
    executor.save(path, export_model=False)
    assert_close(tremula.load(path)(X)["output"], layer(X))


def test_reading_back_draws_no_random_numbers(path):
    (layer := nn.Linear(64, 2)).part = Redrawn()
    (executor := poptorch.inferenceModel(layer)).compile(X)
    before = torch.get_rng_state()
    executor.save(path)
    assert torch.equal(torch.get_rng_state(), before)
