import pytest
import torch

import poptorch
from poptorch import DataLoaderMode
from support import options


@pytest.mark.parametrize("mode", DataLoaderMode)
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_hold_a_whole_call_in_order(mode, workers):
    loader = poptorch.DataLoader(options(2, 3, 2), range(100), 2, num_workers=workers, mode=mode)
    assert (loader.combinedBatchSize, len(loader)) == (24, 4)
    next(iter(loader))
    for _ in range(2):
        assert torch.equal(torch.stack(list(loader)), torch.arange(96).view(4, 24))
    loader.terminate()


def test_the_short_last_batch_can_be_kept_and_runs():
    opts = options()
    model = poptorch.inferenceModel(torch.nn.Identity(), opts)
    loader = poptorch.DataLoader(opts, range(10), 4, drop_last=False)
    assert torch.cat([model(batch) for batch in loader]).tolist() == list(range(10))


def test_a_batch_sampler_gives_micro_batches():
    loader = poptorch.DataLoader(options(2), range(10), batch_sampler=[[0, 9], [1, 8], [2, 7]])
    assert [batch.tolist() for batch in loader] == [[0, 9, 1, 8]]
