"""`tremula.compile`. PyTorch loads only when it is called."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

Step = TypeVar("Step", bound=Callable[..., Any])


@overload
def compile(function: Step, *, strict: bool = False) -> Step: ...
@overload
def compile(*, strict: bool = False) -> Callable[[Step], Step]: ...
def compile(function: Any = None, *, strict: bool = False) -> Any:
    """Compiles a PyTorch function, method or module, with any backward pass and update in it.

    Calling the result has the effect of calling `function`, up to rounding and the random stream.
    What cannot be compiled so runs in PyTorch with one warning or, if `strict`, is an error.
    Beyond a first program it compiles only what its calls have paid for, unless it is `strict`.
    """
    if function is None:
        return functools.partial(compile, strict=strict)
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"tremula.compile takes a function, a method or a module, not {function!r}."
        )
    import torch

    from tremula.torch.compile.function import CompiledFunction
    from tremula.torch.compile.module import compile_module

    if isinstance(function, torch.nn.Module) and not isinstance(function, torch.jit.ScriptModule):
        return compile_module(function, strict)
    return CompiledFunction(function, strict)
