"""Follows a call into TorchScript.

Its interpreter calls operators as Python does, so the tape is complete if its graph has nothing
else. A scripted module keeps its attributes in C++, and those that the graph reads are guarded.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tremula._engine import Check
from tremula.torch import private
from tremula.torch.capture.recurrent import RECURRENT_LAYERS
from tremula.torch.capture.replacements import CHECKED
from tremula.torch.effects.arrays import call_with_exposed
from tremula.torch.fallback import tensors_in
from tremula.torch.obstacles import Kind, Refusal
from tremula.torch.reads.sources import Attribute, Source, Variable
from tremula.torch.reads.tracker import Tracker

_PRIMITIVES = {
    *("Constant", "If", "Loop", "GetAttr", "RaiseException", "Uninitialized", "unchecked_cast"),
    *("ListConstruct", "ListUnpack", "TupleConstruct", "TupleUnpack", "TupleIndex", "TupleSlice"),
    *("DictConstruct", "ConstantChunk", "isinstance", "min", "max", "abs", "dtype", "device"),
    *("layout", "shape", "requires_grad", "is_cpu", "is_cuda", "is_nested", "is_sparse"),
}
# The interpreter has its own code for these, which only calls operators or handles containers.
_INTERPRETED = {
    *("Bool", "Int", "Float", "IntImplicit", "FloatImplicit", "ScalarImplicit", "__getitem__"),
    *("_set_item", "copy", "copy_", "cpu", "dict", "einsum", "get", "index", "index_put", "items"),
    *("index_put_", "keys", "len", "mT", "numpy_T", "size", "split", "stride", "to", "values"),
}
# They use a global state, or need the rules that a recording has for Python's calls of them.
_UNFOLLOWED = {
    *("Generator", "manual_seed", "seed", "initial_seed", "save", "set_grad_enabled", "hash"),
    *("is_leaf", "retain_grad", "retains_grad", "output_nr", "storage_offset", "set_data", "wait"),
    *("_version", "_backward", "requires_grad_", "tensor_split", "local_value", "to_here"),
    *(function.__name__ for function in (*CHECKED, *RECURRENT_LAYERS, *private.PACKING)),
}
_READ_SIZES = {"size", "numel", "shape", "stride", "len"}
_CHANGE_CONTAINERS = {
    *("append", "extend", "insert", "pop", "popitem", "remove", "clear", "reverse", "update"),
    *("setdefault", "_set_item", "Delete", "sort", "add_", "mul_"),
}


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _is_followed(node: Any) -> bool:
    namespace, _, name = node.kind().partition("::")
    if namespace != "aten" or name in _UNFOLLOWED:
        return namespace == "prim" and name in _PRIMITIVES
    signature = node.schema()
    has_kernel = private.has_kernel(signature.partition("(")[0])
    return has_kernel or name in _INTERPRETED or "Tensor" not in signature


def _is_container(value: Any) -> bool:
    return value.type().kind() in ("ListType", "DictType")


def _changes_a_container(node: Any) -> bool:
    is_named = node.kind().partition("::")[2] in _CHANGE_CONTAINERS
    return is_named and _is_container(next(node.inputs()))


def _frozen(value: Any) -> Any:
    if type(value) is dict:
        return _frozen(list(value.items()))
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


def _attribute(path: tuple[str, ...], module: Any) -> Any:
    for name in path:
        module = module.getattr(name)
    return _frozen(module)


def _refusal(what: str) -> Refusal:
    return Refusal(Kind.CODE, f"It calls TorchScript that {what}.", "Call the unscripted code.")


class Scripts:
    def __init__(
        self,
        tracker: Tracker,
        is_recording: Callable[[], bool],
        fix_sizes: Callable[[torch.Tensor], None],
    ) -> None:
        self._snapshot, self._is_recording = tracker.snapshot, is_recording
        self._fix_sizes = fix_sizes
        self._reads_sizes: dict[Any, bool] = {}  # by each function that has been called
        tracker.snapshot.followers.append(self._reach)
        for kind in (torch.ScriptFunction, torch.ScriptMethod):  # type: ignore[attr-defined]
            tracker.patches.replace(kind, "__call__", self._following(kind.__call__))

    def _reach(self, node: int, value: Any) -> bool:
        if type(value) in private.SCRIPTED_TENSOR_DICTS:
            self._snapshot.probe(node, value, lambda tensors: tuple(tensors.items()))
        elif type(value) in (torch.ScriptFunction, torch.ScriptMethod):  # type: ignore[attr-defined]
            self._snapshot.nodes.expect(node, Check.Is, value)
        else:
            return False
        return True

    def _following(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_recording():
                with self._snapshot.noting():
                    if function not in self._reads_sizes:
                        self._reads_sizes[function] = self._read(function)
                    self._snapshot.watched.read_within((args, tuple(kwargs.values())))
                    private.forget_optimized_graphs(function)  # a fused kernel calls no operators
                for tensor in tensors_in((args, kwargs)) if self._reads_sizes.get(function) else ():
                    self._fix_sizes(tensor)
            return call_with_exposed(call, (function, *args), kwargs)

        return __call__

    def _read(self, function: Any) -> bool:
        """Guards what it reads. Tells whether sizes are among that."""
        nodes = list(_nodes_in(graph := function.inlined_graph))
        for node in nodes:
            if not _is_followed(node):
                raise _refusal(f"uses {node.kind()}")
            if node.kind() == "prim::Constant":
                for tensor in tensors_in(node.output().toIValue()):
                    self._snapshot.root(tensor, Variable(f"a constant of {function.name}"))
        paths: dict[int, tuple[str, ...]] = {}
        if isinstance(function, torch.ScriptMethod):  # type: ignore[attr-defined]
            paths[next(graph.inputs()).unique()] = ()
        for node in (node for node in nodes if node.kind() == "prim::GetAttr"):
            if node.input().unique() not in paths or self._snapshot.nodes.node_of(function) is None:
                raise _refusal("reads the attributes of an object that cannot be followed")
            path = paths[node.output().unique()] = (*paths[node.input().unique()], node.s("name"))
            if _is_container(node.output()) and any(map(_changes_a_container, nodes)):
                raise _refusal(f"may change the attribute {path[-1]}")
            if node.output().type().kind() != "ClassType":
                self._read_attribute(function, path)
        return any(node.kind().partition("::")[2] in _READ_SIZES for node in nodes)

    def _read_attribute(self, method: Any, path: tuple[str, ...]) -> None:
        nodes = self._snapshot.nodes
        source: Source = getattr(nodes.source_of(method), "base", nodes.source_of(method))
        source = functools.reduce(Attribute, path, source)
        question = functools.partial(_attribute, path, method.owner)
        self._snapshot.reach(nodes.apply(question, [], source), question())
