"""Turns a graph of Dynamo's back into a function that a user could have written.

Dynamo keeps a checkpoint or a custom `Function` as a higher-order operator, which interprets a
subgraph and may define a class in each call. No recording can follow that, so the subgraph
becomes a function here, once, and the operator becomes a plain call.
"""

import copy
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from tremula.torch import private
from tremula.torch.compile.autograd.pure import mark_checkpoint_pure, mark_pure
from tremula.torch.compile.graph_code import as_function
from tremula.torch.compile.graph_numbers import take_plain_operands, use_plain_arithmetic

Plain = Callable[..., Any]
# What to call in place of a higher-order operator, and with which of its arguments.
Call = tuple[Plain, tuple[Any, ...]]

_FUNCTION_OPTIONS = {"saved_for_backward_idx", "non_differentiable_idx", "dirty_idx"}
_REBINDING = {"shallow_copy_data_", "accumulate_grad_", "requires_grad_", "register_hook"}
_IN_PLACE = operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv


class PlainGraph:
    """`function` does what the graph does. `operators` names the higher-order ones left in it.

    `rebinds_inputs` says whether it gives an input other memory, another shape or a gradient.
    If it has `operands`, they give the function's arguments.
    """

    def __init__(self, module: fx.GraphModule, outer: "PlainGraph | None" = None) -> None:
        self.operators: list[str] = []
        self._module = module
        graph = copy.deepcopy(module.graph)  # since several operators may share a subgraph
        self._has_transforms: bool = any(map(private.is_transform, graph.nodes))
        self._has_transforms |= bool(outer and outer._has_transforms)
        self.operands = None if outer else take_plain_operands(graph)
        use_plain_arithmetic(graph)
        self.rebinds_inputs = any(map(_rebinds_input, graph.nodes))
        for node in list(graph.nodes):
            if isinstance(node.target, private.HigherOrderOperator):
                self._rewrite_operator(node, node.target.name())
            elif plain := _PLAIN_FORMS.get(private.operator_name(node)):
                node.target = plain
            elif node.target is private.tensor_of_numbers:
                node.target = torch.tensor
        for node in graph.find_nodes(op="get_attr"):
            if not node.users:
                graph.erase_node(node)
        self.function = as_function(module, graph)

    def _rewrite_operator(self, node: fx.Node, name: str) -> None:
        call = self._plain_call(name, node.args, node.kwargs)
        if call is None:
            self.operators.append(name)
        else:
            node.target, node.args = call
            node.kwargs = {}

    def _plain_call(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
        match name, args:
            case ("wrap", [body, *operands]) | ("invoke_subgraph", [body, _, *operands]):
                return None if options else (_calling(self._body(body)), tuple(operands))
            case "hints_wrapper" | "strict_mode", [body, operands, *_]:
                return _calling(self._body(body)), tuple(operands)
            case "wrap_with_set_grad_enabled", [enabled, body, *operands]:
                mode = functools.partial(torch.set_grad_enabled, enabled)
                return _calling_under(mode, self._body(body)), tuple(operands)
            case "wrap_with_autocast", [device, dtype, enabled, caches, body, *operands]:
                cast = functools.partial(torch.autocast, device, dtype, enabled, caches)
                return _calling_under(cast, self._body(body)), tuple(operands)
            case "tag_activation_checkpoint" | "wrap_activation_checkpoint", [body, *operands]:
                subgraph = self._subgraph(body)
                options = {**options, **private.checkpoint_options(subgraph)}
                is_state = _state_among_operands(subgraph)
                return _checkpointing(self._body(body), is_state, options), tuple(operands)
            case "autograd_function_apply", [forward, backward, *operands]:
                # Older releases have other options, and `torch.func` needs another kind of class.
                is_known = options.keys() | {"dirty_idx"} == _FUNCTION_OPTIONS
                if is_known and not self._has_transforms:
                    passes = self._pass(forward), self._pass(backward)
                    return _applying(*passes, **options), tuple(operands)
        return None

    def _subgraph(self, node: fx.Node) -> fx.GraphModule:
        return getattr(self._module, str(node.target))

    def _body(self, node: fx.Node) -> Plain:
        return self._nested(self._subgraph(node))

    def _pass(self, node: fx.Node) -> Plain:
        """Dynamo puts `no_grad` around a Function's passes, which would lose second derivatives."""
        module = self._subgraph(node)
        graph = copy.deepcopy(module.graph)
        switches = [x for x in graph.nodes if x.target is private.set_grad_enabled]
        if [x.args for x in switches] == [(False,), (True,)]:
            for switch in switches:
                graph.erase_node(switch)
        return self._nested(fx.GraphModule(module, graph))

    def _nested(self, module: fx.GraphModule) -> Plain:
        nested = PlainGraph(module, self)
        self.operators += nested.operators
        self.rebinds_inputs |= nested.rebinds_inputs
        return nested.function


def _rebinds_input(node: fx.Node) -> bool:
    if not any(x.op == "placeholder" for x in node.all_input_nodes):
        return False
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if name in _REBINDING:
        return True
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    tensor.data = value
    return tensor


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


# The operators that only Dynamo writes.
_PLAIN_FORMS: dict[str, Plain] = {
    "aten::shallow_copy_data_": _assign_data,
    "prims::fma": _multiply_add,
}


def _state_among_operands(body: fx.GraphModule) -> tuple[bool, ...]:
    """Dynamo makes operands of the buffers and counters that a checkpointed function reaches."""

    def is_written(node: fx.Node) -> bool:
        targets = [user.target for user in node.users if user.args[:1] == (node,)]
        return any(x.endswith("_") if isinstance(x, str) else x in _IN_PLACE for x in targets)

    operands = body.graph.find_nodes(op="placeholder")
    return tuple(private.is_buffer(node) or is_written(node) for node in operands)


def _calling(body: Plain) -> Plain:
    """FX can only name a function in its code, and `body` is a method."""

    def call(*operands: Any) -> Any:
        return body(*operands)

    return call


def _calling_under(context: Callable[[], Any], body: Plain) -> Plain:
    def call_under(*operands: Any) -> Any:
        with context():
            return body(*operands)

    return call_under


def _checkpointing(body: Plain, is_state: tuple[bool, ...], options: dict[str, Any]) -> Plain:
    """It stays a checkpoint, because the model may not fit in memory without it."""
    # A graph has no `with` blocks, so stopping early would leave their modes switched on.
    options = {**options, "use_reentrant": False, "early_stop": False}

    def call_checkpoint(*operands: Any) -> Any:
        # A checkpoint refuses arguments that change in place, so state must not be among them.
        state = {k: x for k, x in enumerate(operands) if is_state[k]}

        def run(*arguments: Any) -> Any:
            if "context_fn" not in options:
                mark_checkpoint_pure()
            return body(*[state.get(k, x) for k, x in enumerate(arguments)])

        arguments = [None if k in state else x for k, x in enumerate(operands)]
        return checkpoint(run, *arguments, **options)

    return call_checkpoint


def _applying(
    forward_pass: Plain,
    backward_pass: Plain,
    saved_for_backward_idx: Collection[int],
    non_differentiable_idx: Collection[int],
    dirty_idx: Collection[int] = (),
) -> Plain:
    """The forward pass gives its results, and what the backward pass takes after the gradients."""
    checked = tuple(saved_for_backward_idx)
    constant, dirty = tuple(non_differentiable_idx), tuple(dirty_idx)

    class Subgraphs(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *operands: Any) -> Any:
            result, kept = forward_pass(*operands)
            results = result if isinstance(result, tuple | list) else (result,)
            context.mark_dirty(*[results[k] for k in dirty])
            context.mark_non_differentiable(*[results[k] for k in constant])
            # As in eager, only what the user saved is checked for changes in place.
            context.save_for_backward(*[x if k in checked else None for k, x in enumerate(kept)])
            context.others = tuple(None if k in checked else x for k, x in enumerate(kept))
            return result

        @staticmethod
        @mark_pure
        def backward(context: Any, *gradients: Any) -> Any:
            pairs = zip(context.saved_tensors, context.others)
            return backward_pass(*gradients, *[y if x is None else x for x, y in pairs])

    private.hide_from_dynamo(Subgraphs.backward)

    def apply(*operands: Any) -> Any:
        return Subgraphs.apply(*operands)

    return apply
