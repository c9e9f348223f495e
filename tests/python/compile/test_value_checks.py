"""Where an operator raises for its operands' values, so do compiled calls and executors."""

import math

import pytest
import torch
from torch.nn import functional as F

import poptorch
import tremula
from support import Function

NAN, INF = math.nan, math.inf
HALF = torch.full((2,), 0.5)
TABLE = torch.arange(6.0).view(3, 2)
ROW = torch.tensor([[0.1, 0.5, 0.2]])
MASK = torch.tensor([True, False])
LOG_PROBS = torch.arange(12.0).view(4, 1, 3).sin().log_softmax(2)
LABELS, FRAMES = torch.tensor([1, 2]), torch.tensor([4])
IDENTITY, SINGULAR = [[1.0, 0.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 0.0]]
INDICES = [[0, 1], [2, 0]], [[3, 0], [0, -1]]
WRAPPING = [[0, 1], [2, -3]], [[3, 0], [0, -4]]
PROBABILITIES = [[0.2, 0.7], [0.0, 1.0]], [[0.5, 1.5], [-0.1, 0.5], [NAN, 0.5]]
PIVOTS = [[1, 2], [2, 2]], [[0, 2], [1, 3]]


def filling(dtype):
    return lambda x: torch.zeros(2, dtype=dtype).masked_fill(MASK, x)


# A function of one tensor, the values that PyTorch takes, and those that it refuses.
CASES = {
    "cross entropy's input": (lambda x: F.binary_cross_entropy(x, HALF), *PROBABILITIES),
    "cross entropy's target": (lambda x: F.binary_cross_entropy(HALF, x), *PROBABILITIES),
    "label": (lambda x: F.cross_entropy(ROW, x), [[0], [2], [-100]], [[3], [-1], [2**32]]),
    "margin's label": (lambda x: F.multi_margin_loss(ROW, x), [[0], [2]], [[3], [-1]]),
    "margin's labels": (
        lambda x: F.multilabel_margin_loss(ROW[0], x),
        [[0, 2, -1], [-1, 2, 2]],
        [[3, 0, 0], [0, -1, -2], [0, -1, 3]],
    ),
    "target lengths": (lambda x: F.ctc_loss(LOG_PROBS, LABELS, FRAMES, x), [[2]], [[1], [3], [-1]]),
    "one_hot": (lambda x: F.one_hot(x, 3), *INDICES),
    "quantile": (lambda x: ROW.quantile(x), *PROBABILITIES),
    "embedding": (lambda x: F.embedding(x, TABLE), *INDICES),
    "bags": (lambda x: F.embedding_bag(x[None], TABLE), *INDICES),
    "offsets": (lambda x: F.embedding_bag(LABELS, TABLE, x), [[0, 1], [0, 2]], [[1, 1], [0, 3]]),
    "index_select": (lambda x: TABLE.index_select(0, x), *INDICES),
    "empty slices": (lambda x: torch.ones(3, 0).index_select(0, x), *INDICES),
    "gather": (lambda x: ROW[0].gather(0, x), *INDICES),
    "scatter": (lambda x: ROW[0].scatter(0, x, HALF), *INDICES),
    "index_add": (lambda x: ROW[0].index_add(0, x, HALF), *INDICES),
    "index_copy": (lambda x: ROW[0].index_copy(0, x, HALF), *INDICES),
    "max_unpool": (lambda x: F.max_unpool1d(HALF[None], x[None], 2, 1), *INDICES),
    "subscript": (lambda x: TABLE[x], *WRAPPING),
    "index_fill": (lambda x: TABLE.index_fill(0, x, 9), *WRAPPING),
    "take": (lambda x: ROW.take(x), *WRAPPING),
    "put": (lambda x: ROW.put(x, HALF), *WRAPPING),
    "quotient": (lambda x: 7 // x, [[1, -2]], [[1, 0]]),
    "remainder": (lambda x: LABELS % x, [[1, -2]], [[0, 1]]),
    "repeats": (lambda x: HALF.repeat_interleave(x, output_size=3), [[1, 2], [3, 0]], [[1, 1]]),
    "histc": (lambda x: x.histc(2), [[0.0, 1.0]], [[0.0, INF], [NAN, 1.0]]),
    "half fill": (filling(torch.float16), [1.0, 65504.0, -INF, NAN], [65510.0, -1e9]),
    "byte fill": (filling(torch.uint8), [1, 255, -255], [256, -256]),
    "integer fill": (filling(torch.int8), [1.0, -128.0], [128.0, NAN, INF]),
    "index_fill's value": (lambda x: TABLE.half().index_fill(0, LABELS, x), [1.0], [1e6]),
    "bernoulli": (torch.bernoulli, *PROBABILITIES),
    "double bernoulli": (lambda x: x.double().bernoulli(), *PROBABILITIES),
    "normal": (lambda x: torch.normal(HALF, x), [[1.0, 0.0]], [[1.0, -1.0], [NAN, 1.0]]),
    "poisson": (torch.poisson, [[1.0, 0.0]], [[1.0, -1.0]]),
    "multinomial": (lambda x: x.multinomial(1), [[1.0, 0.0]], [[0.0, 0.0], [INF, 1], [-1.0, 2]]),
    "cholesky": (torch.linalg.cholesky, [IDENTITY], [SINGULAR]),
    "inverse": (torch.linalg.inv, [IDENTITY], [SINGULAR]),
    "inv_ex": (lambda x: torch.linalg.inv_ex(x, check_errors=True)[0], [IDENTITY], [SINGULAR]),
    "cholesky_inverse": (torch.cholesky_inverse, [IDENTITY], [SINGULAR]),
    "lu_solve": (lambda x: torch.linalg.lu_solve(torch.eye(2), x.int(), TABLE[:2]), *PIVOTS),
    "lu_unpack": (lambda x: torch.lu_unpack(torch.eye(2), x.int())[0], *PIVOTS),
    "a fallback": (torch.linalg.svdvals, [IDENTITY], [[[NAN, 0.0], [0.0, 1.0]]]),
}


@pytest.mark.parametrize("is_used", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_call_raises_just_where_pytorch_does(name, is_used):
    function, taken, refused = CASES[name]
    finished = torch.zeros(())

    def step(x):
        result = function(x)
        finished.add_(1)
        return result if is_used else None

    compiled = tremula.compile(step, strict=True)
    for _ in range(4):
        compiled(torch.tensor(taken[0]))
    eager_calls = tremula.inspect(compiled).eager_calls
    for x in map(torch.tensor, taken):
        results = []
        for each in step, compiled:
            torch.manual_seed(0)
            results.append(each(x))
        torch.testing.assert_close(results[1], results[0], equal_nan=True)
    assert tremula.inspect(compiled).eager_calls == eager_calls

    finished.zero_()
    for x in map(torch.tensor, refused):
        with pytest.raises((RuntimeError, IndexError)) as wanted:
            step(x)
        with pytest.raises(wanted.type):
            compiled(x)
    assert finished == 0


@pytest.mark.parametrize("name", ["cross entropy's input", "bernoulli", "normal", "multinomial"])
def test_an_export_makes_the_same_checks(name, tmp_path):
    function, taken, refused = CASES[name]
    tremula.export(lambda x: function(x), tmp_path / "model", torch.tensor(taken[0]))
    loaded = tremula.load(tmp_path / "model")
    for x in taken:
        loaded(torch.tensor(x))
    for x in refused:
        with pytest.raises(tremula.Error) as failure:
            loaded(torch.tensor(x))
        assert failure.value.message.startswith(("binary", "bernoulli", "normal", "torch.multi"))


SATURATING = {"half fill", "index_fill's value"}  # as on an IPU


@pytest.mark.parametrize("name", sorted(CASES.keys() - SATURATING))
def test_an_executor_makes_the_same_checks(name):
    function, taken, refused = CASES[name]
    executor = poptorch.inferenceModel(Function(function))
    for x in taken:
        executor(torch.tensor(x))
    for x in refused:
        with pytest.raises((poptorch.Error, RuntimeError)):
            executor(torch.tensor(x))


def test_a_strict_executor_computes_on_as_an_ipu_did(monkeypatch):
    monkeypatch.setenv("TREMULA_STRICT", "1")
    executor = poptorch.inferenceModel(Function(torch.bernoulli))
    assert executor(torch.tensor([-1.0, 2.0])).tolist() == [0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clone().uniform_(1, 0),
        lambda x: x.clone().random_(5, 3),
        lambda x: x + torch.randint(1000, (2,), dtype=torch.uint8),
        lambda x: torch.bernoulli(x, 2.0),
        lambda x: x.multinomial(0),
        lambda x: x.long() ** -1,
        lambda x: x.char().fill_(300),
        lambda x: F.smooth_l1_loss(x, x, beta=-1),
    ],
)
def test_an_executor_refuses_the_numbers_that_pytorch_refuses(function):
    with pytest.raises(RuntimeError):
        function(HALF)
    with pytest.raises((poptorch.Error, RuntimeError)):
        poptorch.inferenceModel(Function(function))(HALF)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("weight", [1e-60, 1e60])
def test_double_weights_need_not_fit_in_a_float(weight, replacement):
    executor = poptorch.inferenceModel(Function(lambda x: x.multinomial(1, replacement)))
    assert executor(torch.tensor([0, weight, 0], dtype=torch.float64)) == 1
