import pytest
import torch

import poptorch
from support import linear_model, options


def test_setters_chain_and_values_read_back():
    opts = poptorch.Options().deviceIterations(3).anchorMode(poptorch.AnchorMode.Sum)
    opts.Training.gradientAccumulation(4)
    assert (opts.device_iterations, opts.Training.gradient_accumulation) == (3, 4)
    assert opts.output_mode == opts.anchor_mode == poptorch.OutputMode.Sum
    with pytest.raises(AttributeError, match="Did you mean 'deviceIterations'"):
        opts.deviceIteration(2)


@pytest.mark.parametrize("count", [0, -1, 2.0, "2"])
def test_counts_are_positive_integers(count):
    with pytest.raises(AssertionError, match="positive integer"):
        poptorch.Options().replicationFactor(count)


def test_use_freezes_them_but_not_their_clones():
    opts = poptorch.Options()
    poptorch.inferenceModel(linear_model(), opts)
    with pytest.raises(AttributeError, match="frozen"):
        opts.Training.gradientAccumulation(2)
    assert opts.clone().Training.gradientAccumulation(2).gradient_accumulation == 2


def test_inference_cannot_accumulate():
    with pytest.raises(poptorch.Error, match="cannot accumulate"):
        poptorch.inferenceModel(linear_model(), options(accumulation=2))


def test_random_seed_also_seeds_pytorch():
    poptorch.Options().randomSeed(5)
    assert torch.initial_seed() == 5


@pytest.mark.parametrize("level", [5, "LOUD"])
def test_unknown_log_levels(level):
    with pytest.raises(ValueError, match="not a log level"):
        poptorch.setLogLevel(level)
