"""What each program here shares with `whole_runs.py`: its options, and the file of its result."""

import argparse
import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn.utils import parameters_to_vector


class Run:
    def __init__(self, steps: int) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("--steps", type=int, default=steps)
        parser.add_argument("--recipe", action="store_true", help="use the library's one line")
        parser.add_argument("--result", help="a file for how far each weight has moved")
        args = parser.parse_args()
        self.steps: int = args.steps
        self.uses_recipe: bool = args.recipe
        self._result: str | None = args.result
        torch.manual_seed(0)

    @contextlib.contextmanager
    def training(self, weights: Iterable[torch.Tensor]) -> Iterator[None]:
        weights = list(weights)
        start = parameters_to_vector(weights).detach()
        yield
        if self._result:
            torch.save(parameters_to_vector(weights).detach() - start, self._result)
