"""Whatever Python reads is guarded, or else the call runs in PyTorch."""

import abc
import builtins
import collections
import contextvars
import enum
import functools
import importlib
import io
import itertools
import logging
import operator
import random
import sys
import threading
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tremula
from twins import assert_compiles, changed_twice, run_twins

X = torch.arange(1.0, 5)
GAIN = 1.0


def computed_class_attribute(patch):
    class Weights:
        of_a = of_b = 1

    return lambda x: sum(x * getattr(Weights, f"of_{k}") for k in "ab"), Weights, "of_b"


def attribute_that_a_subclass_gains(patch):
    class Base:
        gain = 1

    class Derived(Base):
        pass

    return lambda x: x * Derived.gain, Derived, "gain"


def attribute_that_an_instances_class_gains(patch):
    class Layer(nn.Identity):
        pass

    layer = Layer()
    return lambda x: x * getattr(layer, "gain", 1), Layer, "gain"


def singleton(patch):
    class Once(type):
        made = {}  # noqa: RUF012

        def __call__(cls):
            return cls.made.get(cls) or cls.made.setdefault(cls, super().__call__())

    class Settings(metaclass=Once):
        pass

    return lambda x: x * Settings().gain, Settings(), "gain"


def alias_of_apply(patch):
    settings = types.SimpleNamespace()

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * settings.gain)

    apply, weight = Scaled.apply, torch.ones(4, requires_grad=True)
    return lambda x: torch.autograd.grad(apply(weight * x).sum(), weight), settings, "gain"


def module_by_name(patch):
    patch.setitem(sys.modules, "some_settings", module := types.ModuleType("some_settings"))
    return lambda x: x * importlib.import_module("some_settings").gain, module, "gain"


def module_from_the_table(patch):
    patch.setitem(sys.modules, "some_settings", module := types.ModuleType("some_settings"))
    return lambda x: x * sys.modules["some_settings"].gain, module, "gain"


def users_module_with_a_librarys_name(patch):
    module = types.ModuleType("types.extra")
    module.__file__ = __file__
    exec("def scaled(x): return x * gain", vars(module))
    return lambda x: module.scaled(x), module, "gain"


def class_body(patch):
    def function(x):
        class Local:
            gain = GAIN

        return x * Local.gain

    patch.setitem(globals(), "GAIN", 1)
    return function, sys.modules[__name__], "GAIN"


def past_the_hooks(patch):
    class Box:
        pass

    box = Box()
    return lambda x: x * object.__getattribute__(box, "gain"), box, "gain"


def attribute_getter(patch):
    class Box:
        gain = 1

    return lambda x: x * operator.attrgetter("ga" + str(x.dtype)[:0] + "in")(Box), Box, "gain"


def functions_attribute(patch):
    def helper():
        return getattr(helper, "gain", 1)

    return lambda x: x * helper(), helper, "gain"


def defaults_of_a_function_that_does_not_run(patch):
    class Setter:
        gain = property(None, lambda _, gain: setattr(helper, "__defaults__", (gain,)))

    def helper(gain=1):
        raise NotImplementedError

    return lambda x: x * helper.__defaults__[0], Setter(), "gain"


def default_of_a_context_variable(patch):
    get = contextvars.ContextVar("variable", default=(settings := types.SimpleNamespace())).get
    return lambda x: x * get().gain, settings, "gain"


def class_of_a_threads_own_object(patch):
    class Local(threading.local):
        gain = 1

    local = Local()
    return lambda x: x * local.gain, Local, "gain"


def class_in_a_format(patch):
    class Box:
        gain = 1

    return lambda x: x * int("{0.gain}".format(Box)), Box, "gain"  # noqa: UP030, UP032


def enum_member(patch):
    class Kind(enum.Enum):
        FIRST = 1

        def scaled(self, x):
            return x * self.gain

    return lambda x: Kind.FIRST.scaled(x), Kind.FIRST, "gain"


def subclass_of_a_string(patch):
    class Name(str):
        pass

    name = Name("a")
    return lambda x: x * name.gain, name, "gain"


def attribute_of_a_librarys_module(patch):
    patch.setattr(torch, "some_gain", 1, raising=False)
    return lambda x: x * torch.some_gain, torch, "some_gain"


def loggers_level(patch):
    logging.getLogger("some logger")
    return (
        lambda x: x * logging.getLogger("some logger").level,
        logging.getLogger("some logger"),
        "level",
    )


ATTRIBUTES = [
    computed_class_attribute,
    attribute_that_a_subclass_gains,
    attribute_that_an_instances_class_gains,
    singleton,
    alias_of_apply,
    module_by_name,
    module_from_the_table,
    users_module_with_a_librarys_name,
    class_body,
    past_the_hooks,
    attribute_getter,
    functions_attribute,
    defaults_of_a_function_that_does_not_run,
    default_of_a_context_variable,
    class_of_a_threads_own_object,
    class_in_a_format,
    enum_member,
    subclass_of_a_string,
    attribute_of_a_librarys_module,
    loggers_level,
]


@pytest.mark.parametrize("place", ATTRIBUTES)
def test_an_attribute_is_followed(place, monkeypatch):
    def program(wrap):
        function, owner, name = place(monkeypatch)
        yield from changed_twice(function, functools.partial(setattr, owner, name))(wrap)

    assert_compiles(program, programs=3, eager_calls=7)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (F, "linear"),
        (F, "relu"),
        (torch, "relu"),
        (nn.Linear, "forward"),
        (nn.ReLU, "__call__"),
        (torch.Tensor, "tanh"),
        (torch.Tensor, "norm"),
        (builtins, "abs"),
    ],
)
def test_a_function_of_a_librarys_is_replaced(owner, name):
    def program(wrap):
        layers, original = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), getattr(owner, name)
        function, calls = wrap(lambda x: abs(layers(x).tanh().norm()).detach()), []

        def replacement(*args, **kwargs):
            result = original(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                calls.append(result.detach())
                return result + 1
            return result

        for is_replaced in (False, True, False):
            with pytest.MonkeyPatch.context() as patch:
                if is_replaced:
                    patch.setattr(owner, name, replacement)
                results = [function(X) for _ in range(4)]
            yield results, calls

    assert run_twins(program).eager_calls <= 6


def other_state():
    class Base(abc.ABC):  # noqa: B024
        gain = 1

    class Other(abc.ABC):  # noqa: B024
        gain = 2

    class Derived(Base):
        pass

    lock, file, sizes, other = threading.Lock(), io.StringIO(), [2, 2], Other()
    view = operator.methodcaller("view", sizes)
    return {
        "bases": (lambda x: x * Derived.gain, lambda: setattr(Derived, "__bases__", (Other,))),
        "name": (lambda x: x * len(Other.__name__), lambda: setattr(Other, "__name__", "A")),
        "register": (lambda x: x * isinstance(other, Base), lambda: Base.register(Other)),
        "lock": (lambda x: x * lock.locked(), lock.acquire),
        "file": (lambda x: x * file.closed, file.close),
        "methodcaller": (lambda x: view(x) + 1, lambda: sizes.append(1)),
    }


@pytest.mark.parametrize("name", other_state())
def test_state_outside_any_dict_is_followed(name):
    def program(wrap):
        function, change = other_state()[name]
        function = wrap(function)
        yield [function(X) for _ in range(3)]
        change()
        yield [function(X) for _ in range(3)]

    assert_compiles(program, programs=2, eager_calls=5)


def test_a_class_attribute_that_is_set_by_a_computed_name():
    def program(wrap):
        class Box:
            gain_a = 3

        name = "a"
        function = wrap(lambda x: (setattr(Box, f"gain_{name}", 3), x + 1))
        for gain in (3, 3, 3, 1, 3):
            Box.gain_a = gain
            yield function(X), Box.gain_a

    run_twins(program, strict=False)


def test_the_thread_that_calls_is_followed():
    def program(wrap):
        function = wrap(lambda x: x * (threading.current_thread() is threading.main_thread()))
        results = [function(X) for _ in range(4)]
        (thread := threading.Thread(target=lambda: results.append(function(X)))).start()
        thread.join()
        yield results

    run_twins(program, strict=False)


def test_a_cached_method_answers_for_its_own_instance():
    def program(wrap):
        class Table:
            @functools.lru_cache  # noqa: B019
            def powers(self, count):
                return self.base ** torch.arange(float(count))

        a, b = Table(), Table()
        a.base, b.base = 2.0, 3.0
        function = wrap(lambda table, x: x * table.powers(len(x)))
        for table in [a] * 4 + [b] * 4:
            yield function(table, X)
        b.base = 4.0
        Table.powers.cache_clear()
        for table in [a, b] * 4:
            yield function(table, X)

    assert run_twins(program).eager_calls < 14


def test_a_cache_that_is_cleared_before_each_call_is_filled_again():
    def program(wrap):
        gain = functools.cache(lambda: 2)
        function = wrap(lambda x: x * gain())
        for _ in range(6):
            gain.cache_clear()
            yield function(X), gain.cache_info().currsize

    run_twins(program, strict=False)


def test_a_result_that_was_evicted_and_computed_again():
    def program(wrap):
        noise = functools.lru_cache(1)(lambda key: torch.rand(4))
        function = wrap(lambda x: x * noise(0))
        for _ in range(2):
            yield [function(X) for _ in range(5)]
            noise(1), noise(0)

    assert_compiles(program, eager_calls=5)


def test_a_cache_gets_real_numbers_for_its_keys():
    def program(wrap):
        noise = functools.cache(lambda key: torch.rand(4))
        function = wrap(lambda x: x * noise((x > 0).sum().item()))
        for _ in range(6):
            yield function(X), noise.cache_info().currsize

    assert_compiles(program)


@pytest.mark.parametrize("key", [id, hash])
def test_state_that_is_kept_by_identity(key):
    def program(wrap):
        a, b = nn.Identity(), nn.Identity()
        gains = {key(a): 1, key(b): 2}
        by_id = lambda layer, x: layer(x) * gains[id(layer)]  # noqa: E731
        by_hash = lambda layer, x: layer(x) * gains[hash(layer)]  # noqa: E731
        function = wrap(by_id if key is id else by_hash)
        for layer in [a] * 4 + [b] * 4 + [a]:
            yield function(layer, X)

    assert_compiles(program, programs=2, eager_calls=4)


def test_a_setting_of_pytorchs_is_followed():
    def program(wrap):
        function = wrap(lambda x: x * (1 + torch.are_deterministic_algorithms_enabled()))
        for is_on in (False, True, False):
            torch.use_deterministic_algorithms(is_on)
            yield [function(X) for _ in range(4)]

    assert_compiles(program, programs=2, eager_calls=4)


def test_a_setting_that_the_function_changes_is_changed_each_time():
    def program(wrap):
        function = wrap(lambda x: (torch.use_deterministic_algorithms(True), x * 2))
        for _ in range(5):
            yield function(X), torch.are_deterministic_algorithms_enabled()
            torch.use_deterministic_algorithms(False)

    run_twins(program, strict=False)


def test_a_default_type_that_is_set_inside():
    def thirds(counts):
        torch.set_default_dtype(torch.float64)
        try:
            return counts / 3
        finally:
            torch.set_default_dtype(torch.float32)

    assert_compiles(lambda wrap: map(wrap(thirds), torch.arange(5) + 10**9), tolerance=1e-12)


def unknown():
    draws, counter, lines = iter(random.random, None), itertools.count(), []

    class Hidden:
        count = itertools.count()

    return {
        "eval": lambda x: eval("x * GAIN"),
        "globals": lambda x: x * globals()["GAIN"],
        "C calls C": lambda x: x * next(iter(random.random, None)),
        "an old iterator": lambda x: x * next(draws),
        "a counter": lambda x: x * next(counter),
        "a class's counter": lambda x: x * next(getattr(Hidden, "co" + str(x.dtype)[:0] + "unt")),
        "print in map": lambda x: list(map(print, "a")),
        "a caller's frame": lambda x: x * len(sys._getframe().f_code.co_name),
        "a subclass of Tensor": lambda x: torch.Tensor(Marked(x + 1)),
        "a shape as a tensor": lambda x: torch._shape_as_tensor(x) + len(lines),
    }


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("name", unknown())
def test_what_is_not_known_runs_in_pytorch(name, log, monkeypatch, capsys):
    def program(wrap):
        random.seed(0)
        function = wrap(unknown()[name])
        for gain in (1, 1, 1, 1, 2):
            monkeypatch.setitem(globals(), "GAIN", gain)
            yield function(X), capsys.readouterr().out

    assert run_twins(program, strict=False).eager_calls == 5
    assert len(log) == 1
    assert "test_compile_reads.py" in log[0]


@pytest.mark.parametrize("first", [0, 5])
def test_a_hook_on_an_accumulator_runs(first):
    def program(wrap):
        layer, seen = nn.Linear(4, 1), []
        node = torch.autograd.graph.get_gradient_edge(layer.weight).node
        step = wrap(lambda x: (layer.zero_grad(), layer(x).backward()))
        for number in range(14):
            if number == first:
                handle = node.register_hook(lambda *_: seen.append(1))
            if number == 8:
                handle.remove()
            yield step(X), len(seen)

    run_twins(program, strict=False)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="an older PyTorch")
def test_a_gradients_type_is_followed():
    def program(wrap):
        weight = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
        step = wrap(lambda x: (weight * x).sum().backward())
        for dtype in (torch.bfloat16, torch.float32):
            weight.grad_dtype = dtype
            for _ in range(3):
                step(X)
                yield weight.grad
                weight.grad = None

    assert_compiles(program, programs=2, eager_calls=4)


def test_a_write_counts_a_version_after_calls_on_inference_tensors():
    function, ordinary = tremula.compile(lambda x: x.add_(1).sum()), torch.ones(4)
    with torch.inference_mode():
        for _ in range(4):
            function(torch.ones(4))
        function(ordinary)
    assert ordinary._version == 1


def test_a_write_to_an_inference_tensor_raises():
    state = {"total": torch.zeros(4)}
    function = tremula.compile(lambda x: state["total"].add_(x).sum())
    for _ in range(4):
        function(X)
    with torch.inference_mode():
        state["total"] = torch.zeros(4)
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        function(X)


def test_an_argument_that_pytorch_hides_from_modes():
    def program(wrap):
        loss = wrap(lambda x, y, weight: F.l1_loss(x, y, weight=weight))
        for _ in range(4):
            yield loss(*torch.rand(3, 4))

    assert_compiles(program)


@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoders_fast_path_for_padding(mask_check):
    def program(wrap):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 1, mask_check=mask_check).eval()
        encode = wrap(torch.no_grad()(lambda x, mask: encoder(x, src_key_padding_mask=mask)))
        for _ in range(4):
            yield encode(torch.randn(2, 3, 8), torch.arange(3) >= torch.tensor([[2], [3]]))

    run_twins(program, strict=False)


def test_an_operator_whose_gradient_comes_from_its_python():
    library = torch.library.Library("reads", "FRAGMENT")
    library.define("doubled(Tensor x) -> Tensor")
    library.impl("doubled", lambda x: x * 2, "CPU")

    def program(wrap):
        function, x = wrap(lambda x: torch.ops.reads.doubled(x) + 1), X.clone().requires_grad_()
        for _ in range(4):
            yield torch.autograd.grad(function(x).sum(), x)

    with pytest.warns(UserWarning, match="autograd kernel"):
        run_twins(program, strict=False)


def test_arguments_are_not_asked_anything():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    class Lazy(collections.UserDict):
        def __getattribute__(self, name):
            raise AssertionError

    function = tremula.compile(lambda *_: X + 1)
    ragged = torch.nested.nested_tensor([X, X[:2]])
    for _ in range(4):
        torch.testing.assert_close(
            function(X.as_subclass(Loud), object.__new__(Lazy), ragged), X + 1
        )
