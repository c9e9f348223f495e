"""The fake tensors of one capture, and the IR values that they stand for."""

import collections
import weakref
from typing import Any

import torch

import tremula._engine as _engine
from tremula.core.backend import Array
from tremula.core.values import Graph, Value
from tremula.errors import Error
from tremula.torch import private
from tremula.torch.capture.aliasing import Storages
from tremula.torch.capture.geometry import Geometry
from tremula.torch.capture.origins import Origin, Origins
from tremula.torch.capture.shapes import new_fake
from tremula.torch.dtypes import engine_dtype
from tremula.torch.fallback import HostOp, tensors_in
from tremula.torch.private import concrete, fake_tensor

_NO_DATA = (
    "The value of a computed tensor is needed in Python, by .item(), int(), bool(), an `if` or "
    "the like. But `forward` runs only once, to compile it, when there are no values yet. Use "
    "tensor operations such as torch.where, or return the tensor and read it outside."
)


def require_dense(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided:
        raise Error(
            "A sparse tensor can only be a constant factor, held in a plain attribute. Use "
            ".to_dense(), or sparse=False in a layer."
        )


class Capture:
    """Real tensors may take part, so the module is captured as it is. They are never changed."""

    def __init__(self, graph: Graph, origins: Origins, storages: Storages) -> None:
        self.graph = graph
        self.origins = origins
        self.host_ops: list[HostOp] = []
        self.calls: collections.Counter[str] = collections.Counter()  # by operator
        self.fake_mode = private.FakeTensorMode(allow_non_fake_inputs=True)
        self.fake_mode.cache_enabled = False  # `ShapeRules` asks it only for what is new
        self.storages = storages
        self.looks_at_data = 0  # counts them, since what follows one may not hold for other data
        self._stand_ins: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}  # by storage
        self._literals: list[tuple[torch.Tensor, torch.Tensor, Value]] = []  # real, fake and value
        self._fakes: list[weakref.ref[torch.Tensor]] = []
        self._origin: Origin | None = None  # set while a call is being recorded

    def blank_like(self, like: Value | torch.Tensor) -> torch.Tensor:
        """A fake tensor that has no value yet."""
        with concrete(), self.fake_mode:
            fake = torch.empty(like.shape, dtype=like.dtype)
        self._fakes.append(weakref.ref(fake))
        return fake

    def tensor_for(self, value: Value) -> torch.Tensor:
        fake = self.blank_like(value)
        self.storages.write(fake, value)
        return fake

    def bind(self, real: torch.Tensor, value: Value | None) -> torch.Tensor:
        """From now on the real tensor, and any view of it, stands for the value."""
        with concrete():
            shape, strides, key = real.shape, real.stride(), private.storage_id(real)
            fake = new_fake(self.fake_mode, shape, strides, real.dtype)
            if value is not None:
                self.storages.define_everywhere(fake, value)
        self._stand_ins.setdefault(key, []).append((real, fake))
        return fake

    def value_of(self, tensor: torch.Tensor) -> Value:
        with private.without_function_hooks():
            return self.storages.read(self._fake(tensor))

    def is_constant(self, tensor: torch.Tensor) -> bool:
        self.looks_at_data += 1
        with concrete():
            return not tensor.numel() or self.value_of(tensor).node.is_constant

    def constant_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor's data, if it depends on no input, weight or random number."""
        self.looks_at_data += 1
        with concrete():
            value = self.value_of(tensor) if tensor.numel() else None
            if value is not None and not value.node.is_constant:
                return None
            data = torch.empty(tensor.shape, dtype=tensor.dtype)
            if value is not None:
                out: Array = torch.view_as_real(data) if data.is_complex() else data
                value.node.evaluate_into(out)
            return data

    def data_of(self, tensor: torch.Tensor) -> torch.Tensor:
        data = self.constant_of(tensor)
        if data is None:
            raise Error(_NO_DATA)
        return data

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, fake_tensor.FakeTensor):
            return tensor
        require_dense(tensor)
        known = self._stand_ins.get(private.storage_id(tensor), [])
        for real, fake in known:
            if real is tensor:
                return fake
        with concrete():
            for real, fake in known:
                offset = tensor.storage_offset() - real.storage_offset()
                last = offset + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride()))
                if real.dtype == tensor.dtype and 0 <= offset <= last < real.numel():
                    return fake.as_strided(tensor.shape, tensor.stride(), offset)
            if not tensor.numel():
                return self.bind(tensor, None)
            data = tensor.detach().resolve_conj().resolve_neg()
            if private.is_known_zero(data):
                data = torch.zeros(data.shape, dtype=data.dtype)
            data = torch.view_as_real(data) if data.is_complex() else data
            fake = self.bind(tensor, self.graph.literal(data.contiguous()))
            self._literals.append((tensor, fake, self.storages.whole(fake)))
            return fake

    def reals(self) -> list[torch.Tensor]:
        return [real for known in self._stand_ins.values() for real, _ in known]

    def written_literals(self) -> list[torch.Tensor]:
        """The real tensors that are no variables, and were written in place."""
        return [x for x, fake, value in self._literals if self.storages.whole(fake) is not value]

    def release_reals(self) -> list[tuple[torch.Tensor, bool]]:
        """At the end. Gives the constants that live on, and whether each was written."""
        literals = [
            (weakref.ref(real), self.storages.whole(fake) is not value)
            for real, fake, value in self._literals
        ]
        self._literals, self._stand_ins = [], {}
        living = ((private.revived(reference), written) for reference, written in literals)
        return [(real, written) for real, written in living if real is not None]

    def living_fakes(self) -> list[torch.Tensor]:
        living = (private.revived(reference) for reference in self._fakes)
        return list({id(x): x for x in living if type(x) is fake_tensor.FakeTensor}.values())

    def call_host(
        self, name: str, function: Any, args: Any, kwargs: Any, results: list[Any]
    ) -> None:
        """Has the program call `function`, and gives the fake `results` their values."""
        origin = self._origin or self.origins.current()
        self.graph.engine.set_origin(*origin)
        filled = [x for x in results if x is not None and x.numel()]
        types = [
            _engine.Type(
                engine_dtype(x.dtype.to_real() if x.is_complex() else x.dtype), Geometry.of(x).shape
            )
            for x in filled
        ]
        operands = [self.value_of(x).node for x in tensors_in((args, kwargs)) if x.numel()]
        nodes = self.graph.host_call(len(self.host_ops), name, operands, types)
        self.host_ops.append(HostOp(name, function, args, kwargs, results, origin.line))
        for tensor, node in zip(filled, nodes):
            self.storages.write(tensor, Value(self.graph, node))
