"""Counts a recorded call's work, and ends the recording of one that is too long to pay for."""

import math

import torch

from tremula.torch import private
from tremula.torch.compile import costs
from tremula.torch.compile.autograd.graph import Graph, Stretch
from tremula.torch.compile.recording import Recording
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import Assumption

# One step of a model is recorded on credit, and its size grows with the number of its weights.
_STEP_OPERATORS, _OPERATORS_FOR_A_WEIGHT = 8000, 100
_STEP_BRANCHES, _BRANCHES_FOR_A_WEIGHT = 32, 8  # on data, as distributions check their arguments
_STEP_UPDATES = 16  # of one weight
SHORT_LOOP = 16  # iterations. One with no more may be recorded whole
_GLANCE_OPERATORS = 32
_FIRST_CHECK = 1000  # operators
_OPERATORS_FOR_A_NODE = 3  # of autograd's graph, with those of the backward pass


class Meter:
    def __init__(self, recording: Recording, funds: float) -> None:
        """With the `funds`, it records more than one step."""
        self._recording = recording
        self._operators = self._events = 0
        self._is_glance = False
        self._paid_for = costs.recordable_operators(funds)
        self._next_check = math.inf if funds == math.inf else min(self._paid_for, _FIRST_CHECK)
        self._first_node = private.next_node_number()
        recording.recorder.on_operator = self._count_operator
        recording.tracker.frames.on_many_events = self._count_events

    def allow_only_a_glance(self) -> None:
        """For a first call. It may be the only one, and an optimizer's makes state."""
        tracker = self._recording.tracker
        on_object = tracker.on_object

        def refuse_optimizers(value: object) -> None:
            if issubclass(type(value), torch.optim.Optimizer):
                raise Refusal(Kind.LENGTH, "It is a first step of training.")
            on_object(value)

        tracker.on_object = refuse_optimizers
        self._is_glance, self._next_check = True, _GLANCE_OPERATORS

    def _count_operator(self) -> None:
        self._operators += 1
        self._check()

    def _count_events(self, events: int) -> None:
        self._events += events
        with self._recording.recorder.noting():
            self._check()

    def _check(self) -> None:
        length = self._operators + self._events / costs.EVENTS_FOR_AN_OPERATOR
        if length < self._next_check:
            return
        self._next_check = 1.1 * length + 64  # a check takes longer as the tape grows
        if what := self._beyond_a_step(length):
            cause = f"It {what}, so recording it would take longer than its calls have earned."
            way_out = "Compile the body of its loop, or pass strict=True to compile it anyway."
            raise Refusal(Kind.LENGTH, cause, way_out, "")

    def _beyond_a_step(self, length: float) -> str:
        if self._is_glance:
            return "is more than a small function"
        recording = self._recording
        weights = [
            held.view.buffer
            for held in recording.snapshot.tensors
            if held.requires_grad or issubclass(type(held.tensor), torch.nn.Parameter)
        ]
        trains = any(recording.buffers.writes[x] > _STEP_UPDATES for x in weights)
        branches = sum(type(entry) is Assumption for entry in recording.recorder.entries)
        is_sample = recording.recorder.shapings is not None  # which also has branches on sizes
        searches = not is_sample and branches > _STEP_BRANCHES + _BRANCHES_FOR_A_WEIGHT * len(
            weights
        )
        # A line search would never take the same path again, however much it has earned.
        if length < self._paid_for and not (trains and searches):
            return ""
        if trains:
            return "updates its weights many times"
        if searches:
            return "branches on the data many times"
        if length > _STEP_OPERATORS + _OPERATORS_FOR_A_WEIGHT * len(weights):
            is_python = length > 2 * self._operators
            return "calls very many functions" if is_python else "runs thousands of operators"
        return ""

    def work(self, backward: Graph | None) -> costs.Work:
        """Once the call is over. `backward` is its result's backward pass."""
        recording = self._recording
        entries = recording.recorder.entries
        unseen = costs.repeated_operators(entries)
        if recording.obstacles.first:  # autograd has counted on after the recording stopped
            nodes = private.next_node_number() - self._first_node
            unseen = max(unseen, _OPERATORS_FOR_A_NODE * nodes - self._operators)
        stretches = [x for x in backward.steps if isinstance(x, Stretch)] if backward else []
        both_passes = [*entries, *(entry for x in stretches for entry in x.tape.entries)]
        return costs.Work(
            operators=self._operators,
            unseen_operators=unseen,
            events=self._events,
            elements=costs.elements_of(both_passes),
            products=costs.products_of(both_passes),
            nodes=len(recording.snapshot.nodes.sources),
            stretches=len(stretches),
        )
