"""Special values and long sums, against eager PyTorch."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import binary_ufuncs, unary_ufuncs

import poptorch
import tremula
from support import Function, infer

MAGNITUDES = [0.0, 1e-30, 1e-4, 0.5, 1.0, 2.0, 3.0, 10.5, 100.0, 1e4, 1e30, math.inf]
SPECIAL = torch.tensor([*MAGNITUDES, *(-x for x in MAGNITUDES), math.nan])
PAIRS = torch.cartesian_prod(SPECIAL, SPECIAL).t().contiguous()
FUNCTIONS = {
    op.full_name: (op, arguments)
    for ops, arguments in ((unary_ufuncs, [SPECIAL]), (binary_ufuncs, PAIRS))
    for op in ops
    if torch.float32 in op.supported_dtypes("cpu")
    and not op.name.startswith("_refs")
    and not any(
        word in op.name for word in ("complex", "cfloat", "cdouble", "chalf", "polar", "jit")
    )
}


def agrees_in_some_precision(function, *arguments):
    """Eager PyTorch's own float32 kernels overflow and cancel in places."""
    got, wanted = infer(function, *arguments), function(*arguments)
    precise = function(*(x.double() for x in arguments))
    for x, *references in zip(*([y] if torch.is_tensor(y) else y for y in (got, wanted, precise))):
        right = sum(x.isclose(y.to(x.dtype), 1e-4, 1e-6, equal_nan=True) for y in references) > 0
        wrong = [y[~right][:6].tolist() for y in (*arguments, x, references[0])]
        assert right.all(), wrong


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values(name):
    op, arguments = FUNCTIONS[name]
    if name == "special.zeta":  # PyTorch's series overflows to NaN beyond this
        arguments = arguments[:, (arguments.abs() < 1e4).all(0)]
    if name == "half":  # it saturates, as test_ipu_habits.py checks
        arguments = [SPECIAL[(SPECIAL.abs() <= 65504) | ~SPECIAL.isfinite()]]
    options = op.sample_kwargs("cpu", torch.float32, arguments[0])[0]
    extra = {"nn.functional.threshold": (0.5, 7), "nn.functional.prelu": (torch.tensor([0.25]),)}
    if name == "nn.functional.rrelu":
        options = {"training": False}
    if name in extra:
        options = {}

    def function(*xs):
        more = (x.to(xs[0].dtype) if torch.is_tensor(x) else x for x in extra.get(name, ()))
        return op(*xs, *more, **options)

    agrees_in_some_precision(function, *arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_nextafter_gives_the_very_bits(dtype):
    info = torch.finfo(dtype)
    edges = torch.tensor([info.max, info.tiny, info.tiny * info.eps], dtype=dtype)
    values = torch.cat([SPECIAL[:-1].to(dtype), edges, -edges])
    pairs = values[:, None], values[None]
    got, wanted = infer(torch.nextafter, *pairs), torch.nextafter(*pairs)
    assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(dtype):
    twos, tens = torch.arange(-120, 121, dtype=dtype), torch.arange(10, dtype=dtype)
    assert infer(torch.log2, 2**twos).equal(twos)
    assert infer(torch.log10, 10**tens).equal(tens)
    assert infer(torch.pow, torch.full_like(tens, 10), tens).equal(10**tens)
    assert infer(torch.exp2, twos).equal(2**twos)


WITH_NAN = {
    "extremes": lambda x: [x.amax(1), x.amin(1), *x.max(1), *x.min(1), x.argmax(1), x.argmin(1)],
    "order": lambda x: [x.sort(1)[0], x.topk(2)[0], x.topk(2, largest=False)[0], x.median(1)[0]],
    "scans": lambda x: [x.cumsum(1), x.cumprod(1), x.cummax(1)[0], x.logcumsumexp(1)],
    "sums": lambda x: [
        x.sum(1),
        x.nansum(1),
        x.prod(1),
        x.var(1),
        x.norm(2, 1),
        x.norm(math.inf, 1),
    ],
    "softmax": lambda x: [x.softmax(1), x.log_softmax(1), x.logsumexp(1)],
    "pooling": lambda x: [F.max_pool1d(x, 2, 1), F.adaptive_max_pool1d(x, 2), F.avg_pool1d(x, 2)],
}


@pytest.mark.parametrize("name", WITH_NAN)
def test_reductions_of_nan_and_infinity(name):
    x = torch.tensor(list(itertools.product([-math.inf, -1, 2, math.inf, math.nan], repeat=3)))
    assert_close(infer(WITH_NAN[name], x), WITH_NAN[name](x), equal_nan=True)


def value_and_gradient(function):
    def run(x):
        with torch.enable_grad():
            y = function(x := x.clone().requires_grad_())
            return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    return run


@pytest.mark.parametrize(
    "function",
    [F.hardswish, lambda x: F.smooth_l1_loss(x, torch.zeros(x.shape), beta=2.0)],
)
def test_a_nan_shows_in_the_gradient(function):
    run, x = value_and_gradient(function), torch.tensor([-4, -1, 2, 4, math.nan]).repeat(64)
    assert_close(infer(run, x), run(x), equal_nan=True)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_samples_outside_an_image_do_not_see_a_nan_in_its_corner(mode, padding):
    image, grid = torch.randn(2, 3, 9, 8), torch.rand(2, 6, 7, 2) * 3 - 1.5
    image[..., 0, 0] = math.nan
    run = value_and_gradient(lambda x: F.grid_sample(x, grid, mode, padding, False))
    assert_close(infer(run, image), run(image), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("channels", [2, 19])
@pytest.mark.parametrize(
    "mode, rank", [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)]
)
def test_both_gradients_of_sampling(mode, rank, channels):
    def run(*given):
        image, grid = (x.clone().requires_grad_() for x in given)
        with torch.enable_grad():
            y = F.grid_sample(image, grid, mode, align_corners=False)
            return y.detach(), torch.autograd.grad(y.sin().sum(), (image, grid))

    image = torch.randn(2, channels, *(9, 8, 5)[:rank], dtype=torch.float64)
    args = image, torch.rand(2, *(6, 7, 3)[:rank], rank, dtype=torch.float64) * 3 - 1.5
    assert_close(infer(run, *args), run(*args))


LONG = {
    "sum": torch.sum,
    "mean of columns": lambda x: x.view(-1, 4).mean(0),
    "variance": torch.var,
    "norm": torch.norm,
    "dot": lambda x: x @ x,
    "cumsum": lambda x: x.cumsum(0)[-1],
    "layer norm": lambda x: F.layer_norm(x, x.shape).square().mean(),
    "batch norm": lambda x: F.batch_norm(x.view(-1, 4), None, None, training=True).square().mean(),
    "logsumexp": lambda x: (x - 1000).logsumexp(0),
}


@pytest.mark.engine_only
@pytest.mark.parametrize("name", LONG)
def test_long_sums_under_a_large_mean(name):
    x = torch.rand(1 << 23) + 1000
    assert_close(infer(LONG[name], x).double(), LONG[name](x.double()), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_median_of_a_long_tensor(dtype):
    def medians(*rows):
        return [(x.median(), x.nanmedian()) for x in rows]

    x = torch.randn(5000).to(dtype)
    rows = x, x[1:] - 3, x.round().exp(), x.log(), x * math.nan, x.abs() * -math.inf
    assert_close(infer(medians, *rows), medians(*rows), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("padding", [(1, 1, 1, 1), (4, 0, 2, 3), (-1, 3, 2, -2), (4, -5, 0, 0)])
def test_padding_from_the_edges(mode, padding):
    run, x = value_and_gradient(lambda x: F.pad(x, padding, mode).square()), torch.randn(2, 3, 5, 7)
    assert_close(infer(run, x), run(x))


def test_a_copy_with_given_strides_is_native():
    def filled(x):
        return x.T.index_fill(0, torch.tensor([1]), 5)

    model, x = poptorch.inferenceModel(Function(filled)), torch.randn(3, 4)
    assert_close(model(x), filled(x))
    assert tremula.inspect(model).fallback_ops == []


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_is_an_error(divide):
    with pytest.raises(poptorch.Error, match=r"(?i)zero.*\.py:\d+"):
        infer(lambda a, b: divide(a, b), torch.tensor([4, 5]), torch.tensor([2, 0]))


def test_float16_without_conversion_instructions(monkeypatch):
    monkeypatch.setenv("TREMULA_VECTORS", "portable")
    x = torch.cat([SPECIAL, torch.randn(100)]).half()
    assert_close(infer(lambda x: (x * 3, x.float()), x), (x * 3, x.float()), equal_nan=True)


@pytest.mark.engine_only
def test_all_threads_flush_denormals_as_the_caller_does():
    model, x = poptorch.inferenceModel(Function(torch.square)), torch.full((1 << 20,), 1e-20)
    assert model(x).all()
    torch.set_flush_denormal(True)
    try:
        flushed = model(x)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()
