"""The short cuts that keep a recording cheap lose nothing."""

import argparse
import dis
import fcntl
import gc
import os
import pty
import struct
import subprocess
import sys
import termios
import types
from pathlib import Path

import pytest
import torch

import tremula
import tremula._engine as _engine
from tremula.torch import private
from tremula.torch.compile.recording import Recording
from tremula.torch.obstacles import Refusal
from tremula.torch.reads.bytecode import instructions_of, names_in
from tremula.torch.tape.buffers import Buffers
from twins import network


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


def test_bytecode_is_read_as_dis_reads_it():
    for code in codes_in(compile(Path(argparse.__file__).read_text(), "argparse", "exec")):
        wanted = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        found = instructions_of(code)
        assert [x.opname for x in found] == [x.opname for x in wanted]
        assert all(x.name in ("", y.argval) for x, y in zip(found, wanted))


def test_what_code_does_with_names():
    source = """
def outer(log):
    def inner(self):
        from ..a import b
        log.append(float(b))
        self.count += 1
        return isinstance(b, int)
    return inner
"""
    *_, inner = codes_in(compile(source, "source", "exec"))
    names = names_in(inner)
    assert (names.imports, names.appended) == (("..a",), {"log", "count"})
    assert names.globals == ("float", "isinstance", "int")
    assert names.only_called == {"float", "isinstance"}


@pytest.fixture(params=["DLPack", "Python"])
def reader(request, monkeypatch):
    """Older releases of PyTorch have only the second."""
    if request.param == "Python":
        monkeypatch.setattr(private, "tensor_reader", _engine.TensorReader(None, private._describe))


def test_a_known_view_stands_only_for_its_own_elements(reader):
    base, buffers = torch.zeros(4, 4), Buffers()
    column = base[:, :1]
    for _ in range(2):
        for x in (base, base.T, base[1:], column, column.as_strided((4, 1), (4, 7))):
            for typed in (x, x.view(torch.int32)):
                view = buffers.view_of(typed)
                form = typed.shape, typed.stride(), typed.storage_offset(), typed.dtype
                assert (view.shape, view.strides, view.offset, view.dtype) == form


def test_a_known_view_hides_no_flag_and_no_resizing(reader):
    x, buffers = torch.zeros(4, dtype=torch.complex64), Buffers()
    first = x[:2]
    buffers.view_of(x), buffers.view_of(first)
    with pytest.raises(Refusal, match="not plain"):
        buffers.view_of(x.conj())
    for odd in (torch.ones(2, device="meta"), torch.eye(2).to_sparse(), torch.eye(2).to_mkldnn()):
        with pytest.raises(Refusal):
            buffers.view_of(odd)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        with pytest.raises(Refusal, match="not plain"):
            transform(buffers.view_of)(torch.ones(2))
    x.resize_(4000)
    with pytest.raises(Refusal, match="resizes"):
        buffers.view_of(first)


def test_an_optimizer_converts_each_setting_once():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    recording = Recording()
    recording.call(optimizer.step, (), {}, id)
    names = [getattr(entry, "name", "") for entry in recording.recorder.entries]
    assert recording.obstacles.first is None
    assert names.count("aten._to_copy.default") == 3  # momentum, dampening and the rate


def test_a_backward_pass_that_raises_leaves_the_rest_of_the_graph_usable():
    weight = torch.ones(3, requires_grad=True)

    def fail(_):
        raise KeyError

    def function(x):
        hidden = (weight * x).square()
        last = hidden.exp()
        last.register_hook(fail)
        try:
            last.sum().backward()
        except KeyError:
            return hidden

    compiled = tremula.compile(function)
    for _ in range(5):
        (gradient,) = torch.autograd.grad(compiled(torch.full((3,), 2.0)).sum(), weight)
        assert gradient.tolist() == [8, 8, 8]


def test_the_collector_gets_its_settings_back():
    settings, step = gc.get_threshold(), tremula.compile(lambda x: x.exp(), strict=True)
    for _ in range(5):
        step(torch.ones(3))
        assert (gc.get_threshold(), gc.isenabled()) == (settings, True)
    assert tremula.inspect(step).compilations == 1


STEP = """
import sys, torch, tremula
weight = torch.ones(3, requires_grad=True)
step = tremula.compile(lambda x: (weight * x).sum().backward(), strict=True)
before = set(sys.modules)
for _ in range(5):
    step(torch.ones(3))
print(*set(sys.modules) - before)
"""


def test_the_bar_shows_each_phase_and_a_second_run_loads_nothing(tmp_path):
    terminal, line = pty.openpty()
    fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = {k: x for k, x in os.environ.items() if not k.startswith("TREMULA_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path)

    def loaded_modules():
        command = [sys.executable, "-c", STEP]
        return subprocess.check_output(command, stderr=line, env=environment, text=True).split()

    assert "tremula.torch.capture.tracer" in loaded_modules()
    shown = os.read(terminal, 100_000).decode()
    for phase in ("capture", "optimize", "plan", "generate code"):
        assert f"Compiling: {phase}" in shown
    heavy = "tremula", "torch._dynamo", "sympy"
    assert [name for name in loaded_modules() if name.startswith(heavy)] == []
