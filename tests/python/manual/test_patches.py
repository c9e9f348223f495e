"""docs/patches.md has a row for each patch that the source makes."""

import re
from pathlib import Path

import pytest
from patch_scan import patches_in

ROOT = Path(__file__).parents[3]
OWN_PACKAGES = {folder.name for folder in (ROOT / "python").iterdir()}

# The scan takes these for patches. Each is a file and a name, which is empty if it is computed.
NOT_PATCHES = {
    # They change objects of our own.
    ("lightning_graphcore/_trainers.py", ""),
    ("popdist/poptorch.py", ""),
    ("poptorch/_step/host/numbers.py", ""),
    ("poptorch/_step/replicas.py", "way_back"),
    ("tensorflow_ipu/ops/pipelining_ops.py", "micro_batch"),
    ("tensorflow_ipu/utils.py", ""),
    ("tremula/source/sites.py", ""),
    ("tremula/source/sites.py", "handler"),
    ("tremula/source/syntax.py", ""),
    ("tremula/torch/compile/parts/methods.py", "fallback"),
    ("tremula/torch/compile/meter.py", "on_object"),
    ("tremula/log.py", "propagate"),
    ("tremula/torch/compile/autograd/pure.py", ""),
    ("tremula/torch/compile/autograd/rebuilt.py", "register_prehook"),
    ("tremula/torch/compile/autograd/trial.py", "register_hook"),
    ("tremula/torch/compile/exporting/sizes/samples.py", "on_add"),
    # They set the environment and the signals of poprun's own process.
    ("popdist/poprun.py", "OMP_NUM_THREADS"),
    ("popdist/poprun.py", "PATH"),
    ("popdist/poprun.py", "signal"),
}


def place_of(file):
    return str(file.relative_to(ROOT)).removeprefix("python/")


def files_at(place):
    """A place is a file, a folder or a pattern."""
    pattern = f"{place}**/*" if place.endswith("/") else place
    return [*(ROOT if place.startswith("src/") else ROOT / "python").glob(pattern)]


def rows():
    """The words and the places of each row."""
    for line in (ROOT / "docs/patches.md").read_text().splitlines():
        if line.startswith("|"):
            *text, where = line.strip("|").split("|")
            yield set(re.findall(r"\w+", " ".join(text))), re.findall("`(.+?)`", where)


def test_each_patch_is_listed():
    words_about = {}
    for words, places in rows():
        for file in (file for place in places for file in files_at(place)):
            words_about.setdefault(file, {""}).update(words)
    unlisted = [
        f"{place_of(file)}:{line} {name}"
        for file in sorted([*ROOT.glob("python/**/*.py"), *ROOT.glob("src/**/*.cpp")])
        for line, name in patches_in(file, OWN_PACKAGES)
        if name not in words_about.get(file, ()) and (place_of(file), name) not in NOT_PATCHES
    ]
    advice = "Give each a row of docs/patches.md with its file and name, or add it to NOT_PATCHES:"
    assert not unlisted, "\n".join([advice, *unlisted])


def test_each_listed_place_exists():
    assert [place for _, places in rows() for place in places if not files_at(place)] == []


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import json\njson.dumps = fast", ["dumps"]),
        ("from torch import nn\nkind = nn.Linear\nkind.forward = fast", ["forward"]),
        ("def extend(module):\n    module.load = lambda: None", ["load"]),
        ("mock.patch.object(owner, 'step', fast)", ["step"]),
        ("mock.patch('json.dumps', fast)", ["dumps"]),
        ("setattr(owner, name, fast)", [""]),
        ("layer.__class__ = Watched", [""]),
        ("import os\nos.environ.setdefault('MODE', '1')", ["MODE"]),
        ("import sys\nsys.meta_path.insert(0, finder)", ["meta_path"]),
        ("import sys\nsys.settrace(trace)", ["settrace"]),
        ("frame.f_globals['max'] = fast", ["max"]),
        ("from tremula import log\nlog.level = 1\nself.step = lambda: None", []),
    ],
)
def test_the_scan_knows_each_way_to_patch(tmp_path, source, names):
    (tmp_path / "new.py").write_text(source)
    assert [name for _, name in patches_in(tmp_path / "new.py", OWN_PACKAGES)] == names
