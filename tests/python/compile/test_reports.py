"""Prints, logs and progress bars happen in each call, in order, and with that call's values."""

import contextlib
import io
import logging
import sys

import numpy as np
import pytest
import torch
from tqdm import tqdm

import tremula
from twins import assert_compiles, run_twins

X = torch.arange(1.0, 5)
WEIGHT = torch.nn.Parameter(X.clone())
COUNT = 10


def inputs():
    """Their sums are exact, so that texts can be compared."""
    return [(k, X * (k + 0.25)) for k in range(100, 100 + COUNT)]


def printing(function, capsys):
    def program(wrap):
        compiled = wrap(function)
        for arguments in inputs():
            with contextlib.suppress(IndexError):
                compiled(*arguments)
            yield tuple(capsys.readouterr())

    return program


def several(k, x):
    print("before", x.shape, end=" ")
    metrics = {"sum": x.sum().item()}
    print(k, metrics, (x * 2).numpy(), sep="|", flush=True)
    metrics["sum"] = 0
    print("after", file=sys.stderr)
    return x + 1


PRINTS = {
    "several": several,
    "f-string": lambda k, x: print(f"step {k:5d} of {len(x)}: {x.sum().item():.3f}", f"{-k=}"),
    "tensor": lambda k, x: print(f"{(x.requires_grad_() * 2).sum():.2e} and {x.argmax() + k}"),
    "whole": lambda k, x: print(x, [x.argmax(), x > 300], x.bfloat16().expand(30, 4), WEIGHT),
    "with a node": lambda k, x: print((x * WEIGHT).sum(), {"all": x + WEIGHT}, (x * WEIGHT)[:2]),
    "whole in a text": lambda k, x: print(f"{x * WEIGHT} {x.sum()=} {x.sum() > 1040}", "%s" % -x),
    "format": lambda k, x: print("{:.1%} at {k}".format(x.mean().item(), k=-k)),  # noqa: UP032
    "percent": lambda k, x: print("[%d, %5d] 9%% %.3f %s" % (7, k, x.sum().item(), -k)),  # noqa: UP031
    "one": lambda k, x: print("loss: %.1e" % x.numpy().sum()),  # noqa: UP031
    "nested": lambda k, x: print({"k": f"{-k}", "sums": [f"{x.sum():.1f}!", "{k}"]}),
    "dict": lambda k, x: print(f"{ {'sum': round(x.sum().item(), 1)} } {x.numpy().max():.3f}"),
}


@pytest.mark.parametrize("name", PRINTS)
def test_prints_have_the_values_of_their_call(name, capsys):
    assert_compiles(printing(PRINTS[name], capsys), eager_calls=4)


def test_a_print_in_some_calls(capsys):
    def function(k, x):
        if k % 2:
            print(f"loss {x.sum().item():.3f}")
        return x * 2

    assert_compiles(printing(function, capsys), programs=2, eager_calls=7)


def test_a_call_that_fails_a_check_prints_once_and_no_further(capsys):
    def function(k, x):
        print("first", k)
        print("second", x[(x[:1] == 108.25) * 9].item())

    assert_compiles(printing(function, capsys), eager_calls=5)


def redirected(k, x):
    with contextlib.redirect_stdout(sys.stderr):
        print(x.sum().item())


def briefly(k, x):
    torch.set_printoptions(precision=1)
    print(x)
    torch.set_printoptions(profile="default")


def rounded(k, x):
    with np.printoptions(precision=1):
        print(x.numpy())


@pytest.mark.parametrize(
    "function",
    [
        redirected,
        rounded,
        briefly,
        lambda k, x: (print(x), x.add_(1)),
        lambda k, x: print(len(f"{x}")),
        lambda k, x: print(x.to_sparse()),
        lambda k, x: print("%d" % x.sum().item()),  # noqa: UP031
        lambda k, x: print("%12s" % [x.sum().item()]),  # noqa: UP031
        lambda k, x: print(len(f"{x.sum().item()}")),
        lambda k, x: print(f"{x.sum().item()}".rjust(9)),
        lambda k, x: print(f"{x.sum().item()!r:>9}"),
        lambda k, x: print(f"{x.sum().item():.1f}", f"{x.sum().item() + 0.001:.1f}"),
    ],
)
def test_other_prints_run_in_pytorch(function, capsys):
    def program(wrap):
        for out, err in printing(function, capsys)(wrap):
            yield out, [line for line in err.splitlines() if "tremula" not in line]

    assert run_twins(program, strict=False).eager_calls == COUNT


class Keeper(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        where = record.pathname, record.lineno, record.funcName
        self.records.append((record.levelname, record.getMessage(), where))


def logger_with_a_keeper():
    logger = logging.Logger("training", logging.INFO)
    logger.addHandler(keeper := Keeper())
    return logger, keeper


def test_logs_follow_levels_and_handlers_and_name_their_line():
    def program(wrap):
        logger, keeper = logger_with_a_keeper()

        @wrap
        def step(k, x):
            logger.info("step %d: %.2f", k, x.sum().item())
            logger.debug(f"mean {x.mean():.3f}")
            logger.info("all: %s %.1f", x + 1, x.sum())
            return x * 2

        for k, x in inputs():
            logger.level = logging.DEBUG if k == 107 else logging.INFO
            logger._cache.clear()
            if k == 108:
                logger.addHandler(keeper := Keeper())
            yield step(k, x), keeper.records

    assert_compiles(program, eager_calls=6)


def test_a_handler_that_shares_state_with_the_function_is_an_obstacle():
    logger, _ = logger_with_a_keeper()
    alarms = []
    logger.addFilter(lambda record: record.args[0] < 1060 or alarms.append(1))

    def step(k, x):
        logger.info("%f", x.sum().item())
        return x * len(alarms)

    def program(wrap):
        alarms.clear()
        compiled = wrap(step)
        return (compiled(*arguments) for arguments in inputs())

    run_twins(program, strict=False)
    with pytest.raises(RuntimeError, match="shares state"):
        run_twins(program)


def test_a_progress_bar_moves_in_each_call():
    def program(wrap):
        options = {"mininterval": 0, "miniters": 1, "bar_format": "{desc} {n}{postfix}"}
        with tqdm(total=COUNT, file=(screen := io.StringIO()), **options) as bar:

            @wrap
            def step(k, x):
                bar.set_description(f"step {k}")
                bar.set_postfix(loss=x.sum().item())
                bar.update()
                return x * 2

            for arguments in inputs():
                yield step(*arguments), bar.n
        yield screen.getvalue()

    assert_compiles(program, eager_calls=4)


class Board:
    def __init__(self, watched=None):
        self.file, self.best, self.watched = io.StringIO(), 0, watched

    def show(self, value):
        if value > 1060:
            self.best = value
            print(value, self.watched, file=self.file)


@pytest.mark.parametrize("shares", ["its attribute", "a tensor"])
def test_a_display_that_shares_state_with_the_function_is_not_put_off(shares):
    def program(wrap):
        total = torch.zeros(())
        board = Board(total if shares == "a tensor" else None)

        @wrap
        def step(k, x):
            board.show(x.sum().item())
            total.add_(board.best if shares == "its attribute" else 1)

        for arguments in inputs():
            yield step(*arguments), total, board.file.getvalue()

    run_twins(program, strict=False)


class Watchdog(Board):
    def show(self, value):
        self.check(value)

    def check(self, value):
        assert value < 1070


def test_a_method_that_may_raise_is_not_put_off():
    def program(wrap):
        total, watchdog = torch.zeros(()), Watchdog()

        @wrap
        def step(k, x):
            watchdog.show(x.sum().item())
            total.add_(1)

        for arguments in inputs():
            with contextlib.suppress(AssertionError):
                step(*arguments)
            yield total

    assert run_twins(program, strict=False).compilations == 1


def test_an_export_does_not_drop_a_print(tmp_path, capsys):
    with pytest.raises(RuntimeError, match=r"print\(\)"):
        tremula.export(lambda x: print("called") or x * 2, tmp_path / "function.tremula", X)
