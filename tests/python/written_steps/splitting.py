"""Splits every function of a script at random statements, however little each part holds."""

import ast
import math
import random

from random_functions import handling
from tremula.core import devices
from tremula.core.function import Function
from tremula.core.store import Store
from tremula.source import sites
from tremula.torch.compile.parts import part, plan
from tremula.torch.compile.parts.splitter import Splitter


class RandomSplitter:
    """A `wrap` under which only parts are compiled."""

    def __init__(self):
        self._splitter = Splitter(Function(Store(devices.engine_state)))

    @property
    def is_compiled(self):
        return self._splitter.compiled_calls > 0

    def __call__(self, function):
        def step(*arguments):
            with handling(self._splitter):
                return function(*arguments)

        return step

    def drop_thresholds(self, patch):
        patch.setattr(part, "FEWEST_OPERATORS", 0)
        patch.setattr(plan, "FEWEST_OPERATORS", 0)
        patch.setattr(part, "_LEAST_SAVING", -math.inf)

    def prepare(self, code):
        """The code of one statement, with parts in each function that it defines."""
        new = sites.prepared(code) if code.co_name.isidentifier() else None
        if new and (found := sites.sites_of(new)):
            self._cut(found, found.body.statements)
        return sites.with_inner_code(new or code, self.prepare)

    def _cut(self, found, block):
        """A statement's text decides its lot, so the shrinker leaves most cuts where they are."""
        runs = [[]]
        for statement in block:
            lot = random.Random(ast.unparse(statement.node).partition("\n")[0]).random()
            if lot < (0.5 if statement.blocks else 0.15):  # its blocks or its callees have parts
                runs.append([])
                for inner in statement.blocks.values():
                    self._cut(found, inner)
            elif lot > 0.7:
                runs.append([statement])
            else:
                runs[-1].append(statement)
        for run in runs:
            self._splitter.plan.add(found, run, patience=1)
