"""Notes which operator made each of autograd's nodes in a recorded call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from tremula.torch import private
from tremula.torch.capture.origins import Origin
from tremula.torch.compile.autograd.graph import OperatorCall, Slot
from tremula.torch.obstacles import Refusal
from tremula.torch.private import OpOverload
from tremula.torch.tape.entries import Operation, View
from tremula.torch.tape.operators import traits_of
from tremula.torch.tape.recorder import Recorder

aten = torch.ops.aten
_SEQUENCES = list, tuple


class Made(NamedTuple):
    call: OperatorCall
    origin: Origin | None


def without_flags(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_conj() and not tensor.is_neg():
        return tensor
    with private.unrecorded(), torch.no_grad():
        tensor = tensor.conj() if tensor.is_conj() else tensor
        return private.negated_view(tensor) if tensor.is_neg() else tensor


def _requires_grad(structure: Any) -> bool:
    for item in structure:
        if isinstance(item, torch.Tensor):
            if item.requires_grad:
                return True
        elif isinstance(item, _SEQUENCES) and _requires_grad(item):
            return True
    return False


class Calls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._made: dict[int, Made] = {}  # by the node's number
        # Autograd gives results their node only once the recorder has returned them.
        self._latest: tuple[Made, list[Any]] | None = None
        self.recomputed: list[Operation] = []  # those that ran under saved-tensor hooks
        # PyTorch copies a conjugated operand before the recorder sees it. By the copy's view.
        self.conjugated: dict[View, Slot] = {}
        recorder.around = self._around

    def finish(self) -> None:
        self._settle()
        self._recorder.around = None

    def of(self, node: Node) -> Made | None:
        return (
            None
            if isinstance(node, private.PythonNode)
            else self._made.get(private.node_number(node))
        )

    def slot(self, tensor: torch.Tensor) -> Slot:
        if (view := self._recorder.known_view(tensor)) is not None:  # so it has no flag
            return Slot(view, tensor.requires_grad)
        view = self._recorder.view_of(without_flags(tensor))
        return Slot(view, tensor.requires_grad, tensor.is_conj(), tensor.is_neg())

    def _as_data(self, value: Any) -> Any:
        if type(value) is int:  # `isinstance` is slow to say that something is no tensor
            return value
        if isinstance(value, torch.Tensor):
            return self.slot(value)
        if isinstance(value, _SEQUENCES):
            return tuple([self._as_data(item) for item in value])
        return None if isinstance(value, torch.Generator) else value

    def _settle(self) -> OperatorCall | None:
        if self._latest is None:
            return None
        (made, tensors), self._latest = self._latest, None
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and (node := tensor.grad_fn):
                self._made.setdefault(private.node_number(node), made)
        return made.call

    def _around(self, dispatch: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        # An extension's C++ may switch gradients off inside the node that it is making.
        may_make_node = torch.is_grad_enabled() or not (
            isinstance(op, OpOverload) and traits_of(op).is_aten
        )
        is_hooked = private.saves_through_hooks()
        if not (may_make_node or is_hooked or self._latest):
            return dispatch(op, args, kwargs)
        with recorder.pause:
            with private.without_function_hooks():
                previous = self._settle()
                call = self._before(op, args, kwargs, previous) if may_make_node else None
            count = len(recorder.entries)
            result = dispatch(op, args, kwargs)
            entries = [x for x in recorder.entries[count:] if isinstance(x, Operation)]
            if is_hooked:
                known = {id(x) for x in self.recomputed[-len(entries) :]}  # of nested operators
                self.recomputed += [x for x in entries if id(x) not in known]
            if call and not recorder.obstacles.first:
                with private.without_function_hooks():
                    self._after(call, args, result, entries[-1].origin if entries else None)
        return result

    def _before(
        self, op: Any, args: Any, kwargs: dict[str, Any], previous: OperatorCall | None
    ) -> OperatorCall | None:
        """Notes the operands now, since an operator may change their shapes."""
        if not isinstance(op, OpOverload) or op is aten.detach.default:
            return None
        resolves = op is aten.clone.default and (args[0].is_conj() or args[0].is_neg())
        if not resolves and not _requires_grad((*args, *kwargs.values())):
            return None
        try:
            call = OperatorCall(
                traits_of(op).name, self._as_data(args), self._as_data([*kwargs.items()])
            )
        except Refusal:  # a sparse tensor matters only if its node outlives the call
            return None
        if previous and previous.name == "aten.clone.default" and previous.args == call.args[:1]:
            return call._replace(original=previous.result)
        return call

    def _after(self, call: OperatorCall, args: Any, result: Any, origin: Origin | None) -> None:
        tensors = list(result) if isinstance(result, _SEQUENCES) else [result]
        try:
            if not args or result is not args[0]:
                call = OperatorCall(call.name, call.args, call.kwargs, self._as_data(result))
            elif (base := private.view_base(result)) is not None:
                call, tensors = call._replace(base=self.slot(base)), [base]
        except Refusal:
            return
        if call.name == "aten.clone.default" and (call.args[0].is_conj or call.args[0].is_neg):
            self.conjugated[call.result.view] = call.args[0]
        self._latest = Made(call, origin), tensors
