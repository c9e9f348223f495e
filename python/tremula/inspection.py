"""What became of a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class VaryingSize:
    name: str
    """The axis of a tensor that it is read from, or the line that computes it."""
    bounds: list[int]
    """Those that programs were compiled for."""
    used: int
    """Its sum over all compiled calls."""
    padded: int
    """The sum of its bounds in those calls."""

    @property
    def padding(self) -> float:
        """The share of padding along it."""
        return 1 - self.used / self.padded if self.padded else 0.0

    def __str__(self) -> str:
        bounds = ", ".join(map(str, self.bounds)) or "none yet"
        return f"{self.name} varies, with {self.padding:.0%} padding. Bounds: {bounds}."


def merged(sizes: Iterable[VaryingSize]) -> list[VaryingSize]:
    """One for each name."""
    by_name: dict[str, VaryingSize] = {}
    for new in sizes:
        old = by_name.get(new.name, VaryingSize(new.name, [], 0, 0))
        bounds = sorted({*old.bounds, *new.bounds})
        by_name[new.name] = VaryingSize(
            new.name, bounds, old.used + new.used, old.padded + new.padded
        )
    return list(by_name.values())


@dataclass(frozen=True)
class CompiledPart:
    """A run of statements that has a program."""

    function: str
    lines: str
    calls: int
    """Those that a program made."""
    seconds: float
    """In those calls."""


@dataclass(frozen=True)
class Hindrance:
    """Something that keeps a statement in PyTorch."""

    kind: str
    cause: str
    way_out: str
    calls: list[str]
    """The lines that lead to it, from the outermost."""
    share: float
    """Of the time, from its statement to the next that has a part."""

    def __str__(self) -> str:
        lines = [f"{self.share:4.0%} [{self.kind}] {self.cause} {self.way_out}".rstrip()]
        return "\n".join([*lines, *(f"       at {call}" for call in self.calls)])


@dataclass(frozen=True)
class Explanation:
    """What became of code that is compiled in parts. Print it for a summary."""

    parts: list[CompiledPart]
    """The slowest first."""
    obstacles: list[Hindrance]
    """The costliest first."""
    seconds: float = 0
    """In all its code."""
    largest_left: str = ""
    """The stretch of plain Python and PyTorch that took longest."""
    largest_share: float = 0

    def summary(self, most_parts: int | None = None) -> str:
        share = sum(x.seconds for x in self.parts) / (self.seconds or 1)
        count = f"{len(self.parts)} part{'s' * (len(self.parts) != 1)}"
        lines = [f"Compiled {count}, with {share:.0%} of {self.seconds:.1f} s."]
        for x in self.parts[:most_parts]:
            share = x.seconds / self.seconds
            lines.append(f"{share:4.0%} {x.lines} in {x.function}, {x.calls:,} calls")
        if self.largest_left:
            lines.append(
                f"The most time left, {self.largest_share:.0%}, is in {self.largest_left}."
            )
        return "\n".join(lines)

    def __str__(self) -> str:
        lines = [self.summary()] if self.seconds else []
        heading = "Obstacles:" if self.obstacles else "It has met no obstacle."
        return "\n".join([*lines, heading, *map(str, self.obstacles)])


@dataclass(frozen=True)
class Inspection:
    fallback_ops: list[str]
    """The operators that run in PyTorch because the engine has no lowering for them."""
    compilations: int
    """How many programs were compiled: one for each input signature and optimizer structure."""
    kernels: int
    """How many different kernels the program last used has."""
    memory_bytes: int
    """The arena that the programs share, plus any copy of weights, buffers and optimizer state."""
    eager_calls: int = 0
    """How many calls of a `tremula.compile` function ran wholly in PyTorch."""
    varying_sizes: list[VaryingSize] = field(default_factory=list)
    """The sizes that programs take as data. Those that follow from these are left out."""
    pinned_sizes: list[str] = field(default_factory=list)
    """The lines that needed a varying size as a plain number, so that each value has a program."""
    parts: list[CompiledPart] = field(default_factory=list)
    """Those of a function that is not compiled whole."""


# Each gives the executor behind another package's object, or None.
executor_finders: list[Callable[[Any], Any]] = []


def executor_behind(given: Any, caller: str) -> Any:
    inner = getattr(given, "__func__", None), getattr(given, "_compiled_call_impl", None)
    for executor in given, *inner, *(find(given) for find in executor_finders):
        if hasattr(type(executor), "_inspect"):
            return executor
    raise TypeError(
        f"tremula.{caller} takes the result of tremula.compile, poptorch.trainingModel, "
        "poptorch.inferenceModel or "
        f"ipu_compiler.compile, or an IPUStrategy that has run, not a {type(given).__name__}."
    )


def inspect(executor: Any) -> Inspection:
    """Reports on a compiled function, PopTorch executor or TensorFlow region."""
    return executor_behind(executor, "inspect")._inspect()


def explain(function: Any) -> Explanation:
    """Lists the parts of a `tremula.compile` function, and the obstacles that it has met."""
    executor = executor_behind(function, "explain")
    if not hasattr(executor, "_explain"):
        raise TypeError("tremula.explain takes the result of tremula.compile or autocompile.")
    return executor._explain()
