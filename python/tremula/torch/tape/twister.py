"""Continues a PyTorch generator's stream in the engine, which uses vector instructions for it."""

import functools

import torch

import tremula._engine as _engine


def draw_mask(generator: torch.Generator, address: int, count: int, probability: float) -> None:
    """As `bernoulli_(probability)` on booleans."""
    state = generator.get_state()
    _engine.draw_mask(state.data_ptr(), state.nbytes, address, count, probability)
    generator.set_state(state)


def draw_fractions(generator: torch.Generator, address: int, count: int) -> None:
    """As `uniform_()` on float32."""
    state = generator.get_state()
    _engine.draw_fractions(state.data_ptr(), state.nbytes, address, count)
    generator.set_state(state)


@functools.cache
def agrees_with_pytorch() -> bool:
    """PyTorch does not promise its methods: some builds have used MKL's generator for masks."""
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    count = 1001  # odd, and more than the generator makes at a time
    fractions = torch.empty(2, count, dtype=torch.float32, device="cpu")
    mask = torch.empty(count, dtype=torch.bool, device="cpu")
    try:
        draw_fractions(ours, fractions[0].data_ptr(), count)
        draw_mask(ours, mask.data_ptr(), count, 0.3)
        draw_fractions(ours, fractions[1].data_ptr(), count)
    except RuntimeError:  # the state has another layout
        return False
    first, second = fractions
    return (
        torch.equal(torch.empty_like(first).uniform_(generator=theirs), first)
        and torch.equal(torch.empty_like(first).bernoulli_(0.3, generator=theirs).bool(), mask)
        and torch.equal(torch.bernoulli(first, generator=theirs).bool(), second < first)
        and torch.equal(ours.get_state(), theirs.get_state())
    )
