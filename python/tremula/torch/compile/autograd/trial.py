"""Records the backward pass of one stretch.

It calls the nodes itself. Autograd's engine would run hooks, free what the nodes have saved, and go
on past an input that was computed from another.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from tremula.torch import private
from tremula.torch.capture.origins import Origin
from tremula.torch.compile.autograd.functions import call_backward
from tremula.torch.compile.autograd.graph import FunctionCall, Maker
from tremula.torch.compile.autograd.nodes import Edge, refusal
from tremula.torch.compile.autograd.stretches import Part
from tremula.torch.effects.arithmetic import DTYPES
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.tape.entries import Assumption, Entry, Operation, Scan, View, made_by
from tremula.torch.tape.recorder import Recorder

Trial = Callable[[], contextlib.AbstractContextManager[None]]  # records what runs inside it
_OF_NUMBERS = set(DTYPES.values())


class Recorded(NamedTuple):
    entries: list[Entry]
    seeds: list[View]  # for each of the part's outputs
    gradients: list[View | None]  # for each of its inputs


def _inside_a_backward_pass(run: Callable[[], None]) -> None:
    """Outside one, a checkpoint would run its function again for each tensor that is unpacked."""
    with torch.enable_grad():
        root = torch.zeros((), requires_grad=True)
        root.register_hook(lambda _: run())
        root.backward()


def _arithmetic_in(entries: list[Entry], seeds: list[View]) -> list[Entry]:
    """The entries that only compute with Python's numbers or test them, and need no gradient."""
    late, found = {view.buffer for view in seeds}, list[Entry]()
    for entry in entries:
        views = (*entry.operands, *made_by(entry))
        is_early = all(
            not x.shape and x.dtype in _OF_NUMBERS and x.buffer not in late for x in views
        )
        if is_early and isinstance(entry, Operation | Assumption):
            found.append(entry)
        else:
            late.update(view.buffer for view in made_by(entry))
    return found


class Trials:
    def __init__(
        self,
        recorder: Recorder,
        trial: Trial,
        makers: Mapping[Node, Maker],
        origins: Mapping[Node, Origin | None],
    ) -> None:
        self._recorder, self._trial, self._makers, self._origins = recorder, trial, makers, origins

    def record(self, part: Part, layouts: list[View], has_checkpoint: bool) -> Recorded:
        """`layouts` are those of its outputs' gradients."""
        recorder = self._recorder
        seeds = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype).fill_(1) for x in layouts]
        gradients = dict(zip(part.outputs, seeds))

        def run() -> None:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), self._trial():
                for node, edges in part.nodes.items():
                    self._run_node(node, edges, gradients)

        with recorder.trial() as entries:
            seed_views = [recorder.view_of(x, is_new=True) for x in seeds]
            recorder.fixed_origin = Origin("", "", 0, 0, backward=True)
            try:
                _inside_a_backward_pass(run) if has_checkpoint else run()
            except Refusal:
                raise
            except Exception as error:  # a formula or a user's `backward` may raise any kind
                cause = f"Its result has no backward pass ({str(error).partition(':')[0]})."
                raise Refusal(Kind.AUTOGRAD, cause, "Detach the result.") from None
            finally:
                recorder.fixed_origin = None
        # In a sample, sizes are data. The call itself must check what any pass assumes of them.
        early = _arithmetic_in(entries, seed_views) if recorder.shapings is not None else []
        recorder.entries += early
        checked = set(map(id, early))
        if not all(isinstance(x, Operation | Scan) or id(x) in checked for x in entries):
            raise refusal("Its result's backward pass branches on the data.")
        found = [gradients.get(edge) for edge in part.inputs]
        return Recorded(
            entries, seed_views, [x if x is None else recorder.view_of(x) for x in found]
        )

    def _run_node(self, node: Any, edges: list[Edge], gradients: dict[Edge, torch.Tensor]) -> None:
        if origin := self._origins.get(node):
            self._recorder.fixed_origin = origin._replace(backward=True)
        given = [gradients.pop((node, k), None) for k in range(len(private.gradient_forms(node)))]
        if isinstance(maker := self._makers[node], FunctionCall):
            found = call_backward(maker, node, given)
        else:
            result = node(*given)
            results = result if isinstance(result, tuple) else (result,)
            found = [x for x, (to, _) in zip(results, node.next_functions) if to is not None]
        for edge, gradient in zip(edges, found):
            if gradient is not None:
                shape, dtype = private.gradient_forms(edge[0])[edge[1]]
                gradient = gradient.resolve_conj().resolve_neg().sum_to_size(shape).to(dtype)
                gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
