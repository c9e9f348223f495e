"""What programs rely on because an IPU did it."""

import copy
import importlib.metadata

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from support import (
    EagerTrainer,
    Function,
    WithLoss,
    assert_same_state,
    assert_trains_like_eager,
    infer,
    linear_batch,
    logged,
    options,
)

OWN = poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup


@pytest.mark.parametrize("through_the_module", [False, True])
def test_the_executors_own_mode(through_the_module):
    model = poptorch.inferenceModel(nn.Dropout(0.5))
    (model.model if through_the_module else model).eval()
    assert_close(model(torch.ones(64)), torch.ones(64))


def test_a_write_to_what_backward_needs():
    model = WithLoss(nn.Sequential(nn.Linear(4, 3), Function(lambda y: y.tanh().mul_(3))))
    reference, batch = copy.deepcopy(model), linear_batch()
    reference.net[1].function = lambda y: y.tanh() * 3
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))(*batch)
    EagerTrainer(reference, torch.optim.SGD(reference.parameters(), 0.1))(*batch)
    assert_same_state(model, reference)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = poptorch.BeginBlock(nn.Linear(4, 4), "embed", ipu_id=0)
        self.encode = poptorch.BeginBlock(nn.Linear(4, 4), "encode", ipu_id=1)
        self.decode = poptorch.BeginBlock(nn.Bilinear(4, 4, 1), "decode", ipu_id=2)

    def forward(self, source, target):
        memory = self.encode(self.embed(source))
        y = self.decode(self.embed(target), memory)
        return y, poptorch.identity_loss(y.square(), "mean")


@pytest.mark.parametrize("placement", ["auto", "exact"])
@pytest.mark.engine_only
def test_a_stage_is_entered_again(placement, monkeypatch):
    monkeypatch.setenv("TREMULA_PLACEMENT", placement)
    opts = options(accumulation=6)
    opts.setExecutionStrategy(poptorch.PipelinedExecution("embed", "encode", "decode"))
    assert_trains_like_eager(Translator(), list(torch.randn(2, 12, 4)), (1, 6, 1), opts=opts)


def test_a_forward_that_sets_its_module_up():
    class Lazy(nn.Linear):
        def forward(self, x):
            self.register_forward_hook(lambda *_: None)
            self.mask = self.mask.to(x.dtype)
            return super().forward(x) * self.mask

    layer = Lazy(2, 2)
    layer.mask = torch.tensor([True, False])
    with logged() as messages:
        for model in [poptorch.inferenceModel(layer), poptorch.inferenceModel(layer)] * 2:
            assert model(torch.ones(2))[1] == 0
    assert messages == []


def test_an_inference_model_keeps_the_running_statistics():
    layer, x = nn.BatchNorm1d(3), torch.randn(8, 3) + 5
    model = poptorch.inferenceModel(layer)
    with logged() as messages:
        assert_close(model(x), copy.deepcopy(layer)(x))
    model.copyWeightsToHost()
    assert not layer.running_mean.any() and "does not update" in messages[0]


def test_float16_saturates_on_the_way_forward():
    x, mask = torch.tensor([1.0, 60000, -torch.inf]).half(), torch.tensor([1, 0, 0])
    results = infer(lambda x, m: (x - 100_000 * m, x * 2, (x.float() * 9).half()), x, mask)
    assert [y.tolist() for y in results] == [
        [-65504, 60000, -torch.inf],
        [2, 65504, -torch.inf],
        [9, 65504, -torch.inf],
    ]


@pytest.mark.parametrize(("is_automatic", "wanted"), [(False, 65504), (True, torch.inf)])
def test_a_float16_gradient_overflows_only_for_automatic_loss_scaling(is_automatic, wanted):
    model = Function(lambda x: poptorch.identity_loss(model.w * x * 1000, "sum"))
    model.w, opts = nn.Parameter(torch.ones(1).half()), options()
    opts.anchorTensor("gradient", "Gradient___w")
    opts.Training.setAutomaticLossScaling(is_automatic)
    trainer = poptorch.trainingModel(model, opts)
    assert trainer(torch.tensor([1000.0]).half()) == 65504
    assert trainer.getAnchoredTensor("gradient") == wanted


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_saturated_gradient_trains_the_weight_by_the_largest_half(accumulation):
    model = Function(lambda x: poptorch.identity_loss(model.layer(x), "sum"))
    model.layer = nn.Linear(2, 1, bias=False).half()
    nn.init.zeros_(model.layer.weight)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1, loss_scaling=1024)
    trainer = poptorch.trainingModel(model, options(accumulation=accumulation), optimizer)
    trainer(torch.tensor([[-1000.0, 2.0]] * accumulation).half())
    assert model.layer.weight.tolist() == [[65504 / 1024, -2]]


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("scale", [40_000, 2**20])
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "LAMB"])
def test_overflows_all_along_the_backward_pass_leave_the_weights_finite(kind, scale, stochastic):
    layers = [nn.Embedding(5, 8), nn.Conv1d(3, 3, 3, padding=1), nn.LayerNorm(8), nn.GELU()]
    layers += [nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 2)]
    net = nn.Sequential(*layers).half()
    nn.init.uniform_(net[-1].weight, -8, 8)
    model, opts = WithLoss(net, lambda y, _: poptorch.identity_loss(y, "sum")), options()
    opts.Precision.enableStochasticRounding(stochastic)
    optimizer = getattr(poptorch.optim, kind)(model.parameters(), lr=0.01, loss_scaling=scale)
    before = net[0].weight.detach().clone()
    poptorch.trainingModel(model, opts, optimizer)(torch.randint(5, (4, 3)), torch.zeros(4))
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert not torch.equal(net[0].weight, before)


def test_a_float16_accumulator_saturates():
    model = Function(lambda x: poptorch.identity_loss(model.w * x, "sum"))
    model.w = nn.Parameter(torch.zeros(1))
    optimizer = poptorch.optim.Adam([model.w], 1, loss_scaling=128, accum_type=torch.float16)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.tensor([1000.0]))
    assert_close(model.w, torch.tensor([-1.0]), atol=0.01, rtol=0)


@pytest.mark.parametrize("product", [torch.bmm, lambda a, b: a @ b, lambda a, b: b[0].mm(a[0])])
def test_half_times_float(product):
    a, b = torch.randn(2, 3, 3).half(), torch.randn(2, 3, 3)
    assert_close(infer(product, a, b), product(a.float(), b))


def test_a_weight_for_each_replica():
    model = Function(lambda x: poptorch.identity_loss(model.w * x, "sum"))
    model.w, opts = nn.Parameter(torch.tensor([[1.0] * 3, [2.0] * 3])), options(replicas=2)
    opts.anchorTensor("gradient", "Gradient___w")
    opts.anchorTensor("weight", "w")
    trainer = poptorch.trainingModel(model, opts)
    trainer.per_replica_params["w"] = OWN
    assert trainer(torch.tensor([5.0, 7.0])).tolist() == [15, 42]
    assert trainer.getAnchoredTensor("gradient").tolist() == [5] * 3 + [7] * 3
    assert trainer.getAnchoredTensor("weight").tolist() == [1] * 3 + [2] * 3
    with pytest.raises(poptorch.Error, match="destroy"):
        del trainer.per_replica_params["w"]


def test_a_sparse_constant():
    matrix = torch.randn(3, 2).relu().to_sparse()
    layer = Function(lambda y: torch.sparse.mm(matrix, y) * len(matrix.indices().numpy()))
    model = WithLoss(nn.Sequential(nn.Linear(4, 3), layer))
    assert_trains_like_eager(model, [torch.randn(2, 4), torch.randn(3, 3)])
    x, model = torch.randn(5, 3), poptorch.inferenceModel(Function(lambda x: x @ matrix))
    for _ in range(2):
        assert_close(model(x), x @ matrix.to_dense())
        matrix.mul_(2)


@pytest.mark.parametrize("mode", [poptorch.DataLoaderMode.Sync, poptorch.DataLoaderMode.Async])
def test_each_sampled_batch_is_collated_alone(mode):
    loader = poptorch.DataLoader(
        options(2),
        [1, 2, 3],
        batch_sampler=[[0, 1], [2], [1]],
        collate_fn=lambda items: torch.tensor([*items, 0][:2]),
        drop_last=False,
        mode=mode,
    )
    assert len(loader) == 2 and [x.tolist() for x in loader] == [[1, 2, 3, 0], [2, 0]]


def test_a_parser_serves_subclasses():
    class Base:
        def __init__(self, x):
            self.x = x

    class Doubler(poptorch.ICustomArgParser):
        def yieldTensors(self, structure):
            yield structure.x * 2

        def reconstruct(self, structure, tensors):
            return type(structure)(next(tensors))

    child = type("Child", (Base,), {})(torch.ones(1))
    poptorch.registerCustomArgParser(Base, Doubler())
    assert infer(lambda s: s.x + 1, child) == 3
    poptorch.registerCustomArgParser(Base, None)
    assert infer(lambda s: s.x + 1, child) == 2


@pytest.mark.parametrize(
    "name", ["poptorch", "PopTorch", "poptorch-geometric", "PopTorch._Geometric"]
)
def test_the_distribution(name):
    assert importlib.metadata.version(name) == poptorch.__version__
    assert "poptorch" not in {d.name for d in importlib.metadata.distributions()}


@pytest.mark.parametrize("statement", ["import popxl", "from popart import Builder"])
def test_what_is_out_of_scope_says_so(statement):
    with pytest.raises(ImportError, match="Tremula"):
        exec(statement)


def test_private_names_that_libraries_use_wherever_an_ipu_is_available():
    from poptorch._args_parser import ArgsParser
    from poptorch.options import _IExecutionStrategy

    assert ArgsParser(nn.Linear(1, 1))._varnames == ["input"]
    assert isinstance(poptorch.Options()._execution_strategy, _IExecutionStrategy)
    (executor := poptorch.inferenceModel(nn.ReLU()))(torch.ones(1))
    assert executor._is_attached
    executor.detachFromDevice()
    assert not executor._is_attached
