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
    What cannot be compiled whole is compiled in parts, with a warning, or is an error if `strict`.
    Beyond a first program it compiles only what its calls have paid for, unless it is `strict`.
    """
    if function is None:
        return functools.partial(compile, strict=strict)
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"tremula.compile takes a function, a method or a module, not {function!r}."
        )
    import torch

    from tremula.torch.compile.module import compile_module
    from tremula.torch.compile.parts.whole import SplittingFunction

    if isinstance(function, torch.nn.Module) and not isinstance(function, torch.jit.ScriptModule):
        return compile_module(function, strict)
    return SplittingFunction(function, strict)


def autocompile() -> object:
    """From now on, finds this thread's training steps and busy modules, and compiles them in parts.

    It is `tremula run --compile` for a notebook. Pass its result to `explain` or `profile`.
    """
    import torch  # noqa: F401  under `run --compile` its import calls this function too

    from tremula.torch.compile.parts.discovery import discovery

    return discovery()
