"""Python numbers that are data: what `.item()` gives, learning rates, and others that change.

In a recorded call, a Number stands in for each. It has the real value, and remembers how it was
computed. Where it meets a tensor it becomes one. A comparison, or any use that cannot be followed,
becomes a condition for later calls.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tremula.torch import private
from tremula.torch.obstacles import Pause
from tremula.torch.tape.recorder import Recorder

Formula = Callable[..., Any]


def _on_tensors(function: Formula) -> Formula:
    def apply(*operands: Any) -> torch.Tensor:
        dtype = next(x.dtype for x in operands if torch.is_tensor(x))
        return function(
            *(x if torch.is_tensor(x) else torch.full((), x, dtype=dtype) for x in operands)
        )

    return apply


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
MATH = (
    "sqrt",
    "exp",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tanh",
    "isnan",
    "isinf",
    "isfinite",
)

# What each function of numbers is on tensors.
_FORMULAS: dict[Formula, Formula] = {
    **{f: f for f in map(vars(operator).__getitem__, (*_ARITHMETIC, *_COMPARISONS, "neg", "abs"))},
    **{getattr(math, name): getattr(torch, name) for name in MATH},
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    float: torch.clone,
    int: torch.trunc,
    max: _on_tensors(torch.maximum),
    min: _on_tensors(torch.minimum),
}
_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}


def is_number(value: Any) -> bool:
    return type(value) is Number


def plain(value: Any) -> Any:
    return value.value if is_number(value) else value


def _operator(function: Formula, reflected: bool = False) -> Formula:
    def method(self: "Number", *others: Any) -> Any:
        if any(isinstance(x, torch.Tensor) for x in others):
            return NotImplemented
        return self.owner.apply(function, *((*others, self) if reflected else (self, *others)))

    return method


def _pinning(function: Formula) -> Formula:
    return lambda self, *others, **options: function(self.pinned(), *others, **options)


class Number:
    """It is no subclass of float, since C code would then read its value unseen."""

    __slots__ = ("function", "is_computed", "node", "operands", "owner", "tensor", "value")

    def __init__(self, owner: "Numbers", value: Any) -> None:
        self.owner, self.value = owner, value
        self.node: int | None = None  # of the guard, if it is read from Python's state
        self.function: Formula | None = None
        self.operands: tuple[Any, ...] = ()
        self.tensor: torch.Tensor | None = None
        self.is_computed = False  # from a tensor, so that only the program knows it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pinned(self) -> Any:
        self.owner.pin(self)
        return self.value

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.value, name)
        self.pinned()
        return found

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return (
            torch.tensor(self.pinned(), dtype=_DTYPES[type(self.value)])
            .numpy()
            .astype(dtype or type(self.value))
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.pinned(),)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        numbers = [x for x in private.pytree.tree_leaves((args, kwargs)) if is_number(x)]
        return numbers[0].owner.call_torch(function, args, kwargs or {})

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __xor__, __rxor__ = _operator(operator.xor), _operator(operator.xor, True)
    __lshift__, __rlshift__ = _operator(operator.lshift), _operator(operator.lshift, True)
    __rshift__, __rrshift__ = _operator(operator.rshift), _operator(operator.rshift, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __divmod__, __rdivmod__ = _operator(divmod), _operator(divmod, True)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __neg__, __pos__ = _operator(operator.neg), _operator(operator.pos)
    __abs__, __round__ = _operator(operator.abs), _operator(round)
    __floor__, __ceil__ = _operator(math.floor), _operator(math.ceil)
    __invert__, __trunc__ = _operator(operator.invert), _operator(int)
    __float__, __int__, __index__ = map(_pinning, (float, int, operator.index))
    __repr__, __format__, __hash__ = map(_pinning, (repr, format, hash))


def evaluator(number: Any, leaf: Callable[[Number], Formula]) -> Formula:
    """A function that computes it from the arguments that `leaf`'s functions take."""
    if not is_number(number):
        return lambda *_: number
    if number.function is None:
        return leaf(number)
    function, operands = number.function, [evaluator(x, leaf) for x in number.operands]
    return lambda *given: function(*[operand(*given) for operand in operands])


# These take a tensor wherever they take a number.
_TAKE_TENSORS = {
    *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")),
    *_COMPARISONS,
    *("div", "rdiv", "idiv", "true_divide", "multiply", "divide", "subtract", "remainder"),
    *("clamp", "clip", "clamp_min", "clamp_max", "lerp", "where", "fill", "masked_fill"),
}
FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def with_factor_applied(function: Any, args: Any, kwargs: dict[str, Any], factor: str) -> Any:
    others = {key: x for key, x in kwargs.items() if key != factor}
    return function(args[0], args[1] * kwargs[factor], *args[2:], **others)


class Numbers:
    """Those of one recorded call."""

    def __init__(self, recorder: Recorder, pause: Pause) -> None:
        self._recorder, self._pause = recorder, pause
        self.is_recording = True
        self.computes_in_program = False  # also what follows from Python's own numbers
        self.sources: list[Number] = []
        self.conditions: dict[int, Number] = {}  # each must have its value again
        self.inputs: list[Number] = []  # each one's tensor must be given its value
        self._known: dict[Any, Number] = {}

    def source(self, value: float, node: int) -> Number:
        self.sources.append(number := Number(self, value))
        number.node = node
        if self.computes_in_program:
            number.tensor, number.is_computed = self._tensor_for(number), True
        return number

    def item(self, tensor: torch.Tensor) -> Any:
        """Stands in for `tensor.item()`."""
        with self._pause:
            with private.unrecorded():
                value = tensor.item()
            if type(value) not in (float, int):
                return tensor.item()
            number = Number(self, value)
            number.tensor = tensor.detach().reshape(()).to(_DTYPES[type(value)], copy=True)
        number.is_computed = True
        return number

    def apply(self, function: Formula, *operands: Any) -> Any:
        if not all(type(plain(x)) in _DTYPES for x in operands):
            return function(*(x.pinned() if is_number(x) else x for x in operands))
        value = function(*map(plain, operands))
        if not self.is_recording:
            return value
        key = function, *(id(x) if is_number(x) else repr(x) for x in operands)
        if key not in self._known:
            number = self._known[key] = Number(self, value)
            number.function, number.operands = function, operands
            number.is_computed = any(is_number(x) and x.is_computed for x in operands)
        number = self._known[key]
        return number if type(value) in (float, int) else number.pinned()

    def pin(self, number: Number) -> None:
        if not self.is_recording:
            return
        if not number.is_computed:
            self.conditions[id(number)] = number
        elif number.function is None or number.function in _FORMULAS:
            self._recorder.assume(self.as_tensor(number))
        else:
            for operand in filter(is_number, number.operands):
                self.pin(operand)

    def as_tensor(self, number: Number) -> torch.Tensor:
        if number.tensor is None:
            with self._pause:
                number.tensor = self._tensor_for(number)
        return number.tensor

    def _tensor_for(self, number: Number) -> torch.Tensor:
        dtype = _DTYPES[type(number.value)]
        if not number.is_computed:
            self.inputs.append(number)
            with private.unrecorded(), torch.inference_mode(False):
                return torch.tensor(number.value, dtype=dtype)
        has_base = number.function is math.log and len(number.operands) > 1
        if number.function not in _FORMULAS or has_base:
            values = [x.pinned() if is_number(x) else x for x in number.operands]
            assert number.function
            return torch.tensor(number.function(*values), dtype=dtype)
        is_real = any(type(plain(x)) is float for x in (number, *number.operands))
        exact = torch.float64 if is_real else torch.int64
        operands = [self.as_tensor(x).to(exact) if is_number(x) else x for x in number.operands]
        result = _FORMULAS[number.function](*operands)
        # Which of an int and a float is the larger can change.
        return result if number.function in (max, min) else result.to(dtype)

    def call_torch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls one of PyTorch's functions, with a Number among the arguments."""
        name = getattr(function, "__name__", "").strip("_") if self.is_recording else ""
        if is_number(kwargs.get(FACTORS.get(name, ""))) and len(args) > 1:
            return with_factor_applied(function, args, kwargs, FACTORS[name])
        if (
            name in ("full", "full_like", "new_full")
            and is_number(args[-1])
            and not kwargs.get("requires_grad")
        ):
            return function(*args[:-1], args[-1].value, **kwargs).fill_(args[-1])
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if name in _TAKE_TENSORS and tensors and "alpha" not in kwargs:
            both_bounds = name in ("clamp", "clip")

            def convert(x: Any) -> Any:
                is_bound = both_bounds and type(x) in (float, int)
                return self._beside(tensors, x) if is_number(x) or is_bound else x

            return function(*map(convert, args), **{k: convert(x) for k, x in kwargs.items()})
        args, kwargs = private.pytree.tree_map(
            lambda x: x.pinned() if is_number(x) else x, (args, kwargs)
        )
        return function(*args, **kwargs)

    def _beside(self, tensors: list[torch.Tensor], number: Any) -> torch.Tensor:
        """As a tensor that gives a result the type that the number would give it."""
        typed = [x for x in tensors if x.dtype != torch.bool] or tensors
        like = max(typed, key=lambda x: (x.is_floating_point(), x.dim() > 0))
        if not is_number(number):
            return torch.full((), number, dtype=torch.result_type(like, number))
        tensor = self.as_tensor(number)
        dtype = torch.result_type(like, 0.0 if tensor.is_floating_point() else 0)
        if like.dim() and dtype.is_floating_point:
            dtype = torch.promote_types(dtype, torch.float32)
        return tensor.to(dtype, copy=True)  # autograd may keep it, and an input gets new values
