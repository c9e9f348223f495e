"""Exports with `dynamic_shapes`, against the plain function at every size."""

import collections
import copy
import hashlib
import itertools
import json
import re
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import poptorch
import tremula
from poptorch._exports import to_stablehlo
from tremula.core import archive

DATA = Path(__file__).parents[1] / "data"
N = Dim("n", max=24)
ROWS = {"x": {0: N}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.tremula"


def manifest(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("manifest.json"))


class Trainer:
    def __init__(self, middle):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8, bias=False), middle, nn.Linear(8, 3))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.total, self.log, self.last = torch.zeros(()), [], collections.deque(maxlen=2)
        self.step(*labelled(5))

    def step(self, x, y):
        self.optimizer.zero_grad()
        self.logits = self.model(x)
        loss = F.cross_entropy(self.logits, y)
        loss.backward()
        self.optimizer.step()
        self.logits = self.logits.detach()
        self.total = self.total + loss.detach() * len(x)
        self.log.append(loss.item())
        self.last.append(loss.item())
        return loss.detach()


def labelled(rows):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


def test_a_training_step_goes_on_at_every_size(path):
    plain = Trainer(nn.Tanh())
    tremula.export(plain.step, path, *labelled(7), dynamic_shapes=({0: N}, [N]))
    loaded = tremula.load(path)
    for rows in range(1, 25):
        x, y = labelled(rows)
        assert_close(loaded(x, y)["output"], plain.step(x, y), rtol=1e-4, atol=1e-5)
        if rows == 10:
            loaded.save(path)
            loaded = tremula.load(path)
    state = loaded.state_dict()
    assert_close(state["total"], plain.total)
    for name, tensor in plain.model.state_dict().items():
        assert_close(state[f"model.{name}"], tensor, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("least", [1, 2])
def test_only_the_users_own_call_leaves_a_trace(path, least):
    """With one row, BatchNorm raises in the middle of a call."""
    plain, exported = (Trainer(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())) for _ in range(2))
    x, y = labelled(7)
    shapes = dict.fromkeys("xy", (Dim("n", min=least, max=24),))
    with torch.random.fork_rng():
        wanted, random_state = plain.step(x, y), torch.get_rng_state()
    if least == 1:
        with pytest.raises(tremula.Error, match=r"n = 1: It raises ValueError.*min.*sizes.py"):
            tremula.export(exported.step, path, x, y, dynamic_shapes=shapes)
    else:
        assert tremula.export(exported.step, path, x, y, dynamic_shapes=shapes) == wanted
    assert torch.equal(torch.get_rng_state(), random_state)

    def state(t):
        gradients = [weight.grad for weight in t.model.parameters()]
        momenta = t.optimizer.state_dict()["state"]
        return t.model.state_dict(), momenta, gradients, t.total, t.logits, t.log, list(t.last)

    assert_close(state(exported), state(plain))
    assert path.exists() == (least == 2)


def branches(x):
    if len(x) == 1:
        return x + 1
    return x.cumsum(0) if len(x) > 9 else x * len(x)


FUNCTIONS = {
    "statistics": lambda x: (x.mean(0), x.amax(), x.softmax(0), x.shape[0], x / len(x) ** 0.5),
    "layouts": lambda x: (x.T, x.flatten(), torch.cat([x, x[:1], x]), x @ x.T, x[-1]),
    "strides": lambda x: (x[::3], F.avg_pool1d(x.T, 3, 2, 1)),
    "a short slice": lambda x: x[:5] * 2,
    "branches": branches,
    "one special size": lambda x: -x if len(x) == 11 else x + 1,
    "rounded arithmetic": lambda x: x[: int(len(x) ** 0.5)] * 2,
    "a mask": lambda x: (x[x > 0], x[x[:, 0] < 0].sum(0)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_outputs_follow_the_inputs(path, name):
    torch.manual_seed(0)
    function = FUNCTIONS[name]
    tremula.export(function, path, torch.randn(13, 3), dynamic_shapes=ROWS)
    loaded = tremula.load(path)
    for rows in (*range(1, 25), 1, 1, 1):
        x = torch.randn(rows, 3)
        wanted = function(x)
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        assert_close(list(loaded(x).values()), list(map(torch.as_tensor, wanted)))


def test_attention_with_two_sizes(path):
    embedding, layer = (
        nn.Embedding(50, 16),
        nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True),
    )

    @torch.no_grad()
    def encode(batch):
        return layer(embedding(batch["ids"]), src_key_padding_mask=batch["padding"])

    def texts(rows, length):
        padding = torch.arange(length) > torch.randint(length, (rows, 1))
        return {"ids": torch.randint(50, (rows, length)), "padding": padding}

    axes = {0: Dim("rows", max=6), 1: Dim("length", max=20)}
    shapes = {"batch": {"ids": axes}, "batch.padding": axes}
    tremula.export(encode, path, texts(3, 7), dynamic_shapes=shapes)
    loaded = tremula.load(path)
    for sizes in itertools.product((1, 2, 6), (1, 2, 6, 16, 20)):
        batch = texts(*sizes)
        assert_close(loaded(*batch.values())["output"], encode(batch), rtol=1e-4, atol=1e-5)


def test_indices_into_a_varying_axis(path):
    def neighbours(x, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])

    def graph(nodes, edges):
        return torch.randn(nodes, 3), torch.randint(nodes, (2, edges))

    shapes = {"x": {0: N}, "edges": {-1: Dim("edges", max=1_000)}}
    tremula.export(neighbours, path, *graph(20, 50), dynamic_shapes=shapes)
    loaded = tremula.load(path)
    for sizes in (1, 1), (24, 1), (1, 1_000), (7, 7), (24, 999):
        x, edges = graph(*sizes)
        assert_close(loaded(x, edges)["output"], neighbours(x, edges), rtol=1e-4, atol=1e-3)
    with pytest.raises(tremula.Error, match="out of range"):
        loaded(torch.randn(5, 3), torch.tensor([[5], [0]]))


def test_small_calls_get_programs_with_small_bounds(path):
    model = tremula.compile(nn.Linear(128, 128).requires_grad_(False))
    shapes = {"input": {0: Dim("n", max=4096)}}
    tremula.export(model, path, torch.randn(3, 128), dynamic_shapes=shapes)
    assert tremula.inspect(model).eager_calls == 0
    assert "calls/1.txt" in manifest(path)["sha256"]
    loaded = tremula.load(path)
    for rows in (n + more for n in (1, 16, 64, 256, 1024, 4095) for more in (0, 1)):
        x = torch.randn(rows, 128)
        assert_close(loaded(x)["output"], model(x))


def test_wrong_shapes_change_nothing(path):
    total = torch.zeros(())

    def add(x, pairs):
        return total.add_((x[:, 0] * pairs[1:].view(-1, 2).sum(1)).sum()).clone()

    shapes = {"x": {0: N}, "pairs": {0: 2 * N + 1}}
    tremula.export(add, path, torch.ones(3, 2), torch.ones(7), dynamic_shapes=shapes)
    loaded = tremula.load(path)
    for x, pairs, words in [
        ((25, 2), (51,), r"'x' has shape \[25,2\], but its axis 0 must be n, from 1 to 24"),
        ((0, 2), (1,), "from 1 to 24"),
        ((3, 3), (7,), "axis 1 is fixed at 2"),
        ((3,), (7,), "takes 2 axes"),
        ((3, 2), (8,), r"must be 2 \* n \+ 1, from 3 to 49"),
        ((3, 2), (9,), "'x' has n = 3"),
    ]:
        with pytest.raises(tremula.Error, match=words + ".*test_exported_sizes.py"):
            loaded(torch.ones(x), torch.ones(pairs))
    with pytest.raises(tremula.Error, match="f64"):
        loaded(torch.ones(3, 2).double(), torch.ones(7))
    assert loaded(torch.ones(5, 2), torch.ones(11))["output"] == 6 + 10


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"z": {0: N}}, r"names 'z', but the inputs are \['x', 'y'\]"),
        ({"x": {2: N}}, "axis 2 of 'x'"),
        ({"x": N}, "where a dict belongs"),
        ({"x": {0: Dim("n")}}, "needs a name and a max"),
        ({"x": {0: Dim.AUTO}}, "needs a name and a max"),
        ({"x": {0: Dim("n", max=4)}}, "has 5, which does not fit 'n' from 1 to 4"),
        ({"x": {0: N, 1: N}}, "'x' has n = 5"),
        ({"x": {0: N}, "y": {0: Dim("n", max=9)}}, "two ranges"),
    ],
)
def test_a_wrong_declaration_is_refused_before_the_call(path, shapes, words):
    with pytest.raises(tremula.Error, match=words):
        tremula.export(lambda x, y: pytest.fail(), path, *labelled(5), dynamic_shapes=shapes)


def writes_through_an_alias(x):
    """With one row, `contiguous` makes no copy."""
    y = x * 2
    y.T.contiguous().add_(10)
    return y


def remembers():
    state = {"last": torch.zeros(6, 3)}

    def step(x):
        total, state["last"] = state["last"].sum(), x * 2
        return total

    return step


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * 2 if len(x) % 2 else x, r"other work.*fixed.*sizes.py:{line}"),
        (lambda x: sum(x[k] for k in range(len(x))), r"not the same.*sizes.py:{line}"),
        (lambda x: x.view(-1, 2), r"raises RuntimeError.*sizes.py:{line}"),
        (lambda x: x.squeeze(), "n = 1: 'output' has another type or number of axes"),
        (lambda x: x.repeat_interleave((x[:, 0] > 0) + 2, 0), "no bound.*sizes.py:{line}"),
        (remembers(), "changes .*last"),
        (writes_through_an_alias, "n = 1: The export gives other values for 'output'"),
        (lambda x: x[1:] * 2, "n = 1: Its result 'output' is empty"),
    ],
)
def test_what_would_be_wrong_at_some_size_is_refused(path, function, words):
    path.write_text("earlier")
    x = torch.arange(-7.0, 11).view(6, 3)
    with pytest.raises(tremula.Error, match=words.format(line=function.__code__.co_firstlineno)):
        tremula.export(function, path, x, dynamic_shapes=ROWS)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_only_a_file_with_varying_sizes_has_the_new_version(path):
    tremula.export(lambda x: x * 2, path, torch.ones(3), dynamic_shapes={"x": [None]})
    tremula.load(path).save(path)
    assert manifest(path)["version"] == 2
    tremula.load(DATA / "version_3.tremula").save(path)
    assert manifest(path)["version"] == 3


def test_a_stored_function_of_version_3_resumes():
    """It adds the rows of `x` to `total`, and gives that and the positive elements."""
    loaded, x = tremula.load(DATA / "version_3.tremula"), torch.randn(5, 2)
    assert_close(loaded(x), {"total": x.sum(0) + torch.tensor([-3, 6]), "positive": x[x > 0]})


def test_other_tools_refuse_varying_sizes(path):
    with pytest.raises(tremula.Error, match="without dynamic_shapes"):
        to_stablehlo(DATA / "version_3.tremula")
    model = poptorch.inferenceModel(nn.Linear(3, 3))
    with pytest.raises(tremula.Error, match=r"Only tremula\.export takes dynamic_shapes"):
        model.compileAndExport(path, torch.ones(2, 3), dynamic_shapes={"input": {0: N}})
    with pytest.raises(tremula.Error, match="does not take a PopTorch executor"):
        tremula.export(model, path, torch.ones(2, 3), dynamic_shapes={"input": {0: N}})


def places_in(value):
    for key, item in enumerate(value) if isinstance(value, list) else value.items():
        yield value, key
        if isinstance(item, list | dict):
            yield from places_in(item)


def stored_members():
    with zipfile.ZipFile(DATA / "version_3.tremula") as file:
        return {name: file.read(name) for name in file.namelist() if name != "manifest.json"}


def run_edited(path, member, text, x):
    """With checksums that hold. None if it is refused."""
    members = stored_members() | {member: text.encode()}
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    head = {"format": archive.FORMAT, "version": 3, "sha256": sums}
    with zipfile.ZipFile(path, "w") as file:
        for name, data in (members | {"manifest.json": json.dumps(head)}).items():
            file.writestr(name, data)
    try:
        return tremula.load(path)(x)
    except tremula.Error as error:
        assert "bug" not in str(error)
        return None


def test_a_damaged_description_is_refused_or_harmless(path):
    described, x, refusals = json.loads(stored_members()["call.json"]), torch.ones(8, 2), 0
    places = range(len(list(places_in(described["varying"]))))
    for place, wrong in itertools.product(places, (-1, 1, 9, 2**62, [])):
        edited = copy.deepcopy(described)
        holder, key = list(places_in(edited["varying"]))[place]
        holder[key] = wrong
        if outputs := run_edited(path, "call.json", json.dumps(edited), x):
            rows = len(outputs["positive"]) // 2  # another offset gives `x` another length
            total = torch.tensor([-3.0, 6]) + rows
            assert_close(outputs, {"total": total, "positive": x[:rows].flatten()})
        refusals += outputs is None
    assert refusals > 100


@pytest.mark.parametrize("wrong", [-(2**40), 2**40])
def test_damaged_lengths_stay_inside_the_buffers(path, wrong):
    text, refusals = stored_members()["calls/0.txt"].decode(), 0
    for found in re.finditer(r"= (reshape|mul|reduce) i64\[\] .*", text):
        edited = text.replace(found[0], f"= constant i64[] () scalar={wrong}")
        outputs = run_edited(path, "calls/0.txt", edited, torch.ones(5, 2))
        assert outputs is None or len(outputs["positive"]) <= 16
        refusals += outputs is None
    assert refusals
