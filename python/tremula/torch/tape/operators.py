"""What the recorder must know of an operator. Asking PyTorch takes longer than most of them run."""

from typing import Any

import torch

from tremula.torch import private
from tremula.torch.private import OpOverload
from tremula.torch.tape import lazy_flags

aten = torch.ops.aten

# Their results say nothing of any value.
_METADATA = (
    *("is_same_size", "_has_same_storage_numel", "_has_compatible_shallow_copy_type"),
    *("_fused_sdp_choice", "is_pinned"),
)
_SPECIAL = aten.lift_fresh.default, aten.equal.default, aten.allclose.default, private.read_scalar


class Traits:
    def __init__(self, op: OpOverload) -> None:
        short_name = op.overloadpacket.__name__
        self.op, self.name = op, str(op)
        self.is_unseen = op.namespace in ("profiler", "prim") or short_name in private.SPARSE_VIEWS
        self.is_composite = not self.is_unseen and private.is_composite_in_eager(op)
        # On plain tensors, it needs nothing but to be run and noted.
        self.is_ordinary = not (
            self.is_unseen or self.is_composite or op in _SPECIAL or op in lazy_flags.SETTERS
        )
        self.is_aten = op.namespace == "aten"
        self.is_custom = not (self.is_aten or self.is_unseen)
        self.is_collective = "c10d" in op.namespace
        self.is_metadata = short_name in _METADATA or short_name.startswith("sym_")
        self.uses_offsets = short_name.startswith(("as_strided", "set_"))
        self.only_changes_view = torch.Tag.inplace_view in op.tags or short_name == "set_"
        self.may_draw = torch.Tag.nondeterministic_seeded in op.tags
        self._is_batch_norm = op is aten.native_batch_norm.default
        self._written = [
            (place, argument.name)
            for place, argument in enumerate(private.schema(op).arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.may_write = bool(self._written) or self._is_batch_norm

    def written(self, args: Any, kwargs: Any) -> list[Any]:
        """The arguments that it writes to. `kwargs` is a dict, or its items."""
        if self._is_batch_norm:  # its schema does not admit that it updates its statistics
            return list(args[3:5]) if args[5] else []
        return [args[k] if k < len(args) else dict(kwargs).get(name) for k, name in self._written]


_by_id: dict[int, Traits] = {}  # since an operator's own hash is written in Python


def traits_of(op: OpOverload) -> Traits:
    if (traits := _by_id.get(id(op))) is None:
        traits = _by_id[id(op)] = Traits(op)
    return traits
