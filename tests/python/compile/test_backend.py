"""`torch.compile(backend="tremula")`."""

import torch
from torch import nn

import tremula
from twins import batch, run_twins


def test_the_back_end_with_graph_breaks_and_changing_sizes(monkeypatch, log):
    from tremula.torch.compile import backend

    graphs, make = [], backend.CompiledFunction
    monkeypatch.setattr(
        backend, "CompiledFunction", lambda *a, **k: graphs.append(make(*a, **k)) or graphs[-1]
    )

    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            hidden = self.first(x)
            branch = self.norm(hidden).tanh()
            torch._dynamo.graph_break()
            return self.first(hidden * branch).view(len(x), 2, 2).sum(1)

    def program(wrap):
        model = Broken()
        call = model if wrap(abs) is abs else torch.compile(model, backend="tremula")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for samples in [4] * 4 + [6, 7] * 4:
            optimizer.zero_grad()
            call(batch(samples)[0]).square().mean().backward()
            optimizer.step()
            yield model
        with torch.no_grad():
            for _ in range(4):
                yield call.eval()(batch()[0])

    run_twins(program)
    assert len(graphs) == 6
    assert all(tremula.inspect(graph).compilations for graph in graphs)
    assert log == []


def test_accelerate_can_name_the_back_end():
    from accelerate.utils import DynamoBackend, TorchDynamoPlugin

    assert TorchDynamoPlugin(backend="tremula").to_kwargs()["backend"] == "tremula"
    assert "TREMULA" not in DynamoBackend.list()
