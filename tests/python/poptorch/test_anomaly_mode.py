"""In anomaly mode a program trains as usual, and fails where a gradient is NaN."""

import copy

import pytest
import torch
from torch.testing import assert_close

import poptorch

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")


class Root(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).square().sqrt(), "sum")


@pytest.mark.parametrize("is_compiled_before", [False, True])
def test_a_nan_gradient_is_an_error_that_loses_nothing(is_compiled_before):
    model, x = Root(2, 1, bias=False), torch.ones(1, 2)
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    if is_compiled_before:
        trainer.compile(x)
    with torch.autograd.detect_anomaly():
        trainer(x)
        reference(x).backward()
        optimizer.step()
        for step in (trainer, lambda x: reference(x).backward()):
            with pytest.raises(RuntimeError, match=r"'PowBackward0'.* returned nan values"):
                step(x * 0)
        assert torch.is_anomaly_enabled()
    assert_close(model.weight, reference.weight)


def test_a_nan_that_reaches_no_weight_is_no_error():
    class Padded(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x).where(x[:, :1] != 0, 0)
            return poptorch.identity_loss(y.square().sqrt(), "sum")

    model, x = Padded(2, 1), torch.tensor([[1.0, 2.0], [0.0, 0.0]])
    expected = model.weight - torch.autograd.grad(model(x), model.weight)[0]
    with torch.autograd.detect_anomaly():
        poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(x)
    assert_close(model.weight, expected)


def test_forward_may_turn_the_mode_on():
    class Careful(Root):
        def forward(self, x):
            torch.autograd.set_detect_anomaly(True)
            return super().forward(x)

    with pytest.raises(poptorch.Error, match=r"test_anomaly_mode.py:\d+, returned nan values"):
        poptorch.trainingModel(Careful(2, 1, bias=False))(torch.zeros(1, 2))
