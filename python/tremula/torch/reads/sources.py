"""Where a value came from. Printed, a source looks much like the Python that reads it."""

from collections.abc import Iterator
from dataclasses import dataclass

from tremula.torch import private


@dataclass(slots=True, unsafe_hash=True)
class Argument:
    """Nothing assigns to a source's fields, but frozen ones are slow to make."""

    key: int | str

    def __str__(self) -> str:
        return f"argument {self.key}"


@dataclass(slots=True, unsafe_hash=True)
class Variable:
    """A global, a closure's variable, a module or a class. A frame's own globals have no name."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(slots=True, unsafe_hash=True)
class Attribute:
    base: "Source"
    name: str

    def __str__(self) -> str:
        return f"{self.base}.{self.name}".lstrip(".")


@dataclass(slots=True, unsafe_hash=True)
class Item:
    base: "Source"
    key: int | str  # in a dict, a key that is no string has its place instead

    def __str__(self) -> str:
        if isinstance(self.base, Attribute) and self.base.name in private.MODULE_REGISTRIES:
            return f"{self.base.base}.{self.key}"
        return f"{self.base}[{self.key!r}]"


Source = Argument | Variable | Attribute | Item


def chain(source: Source) -> Iterator[Source]:
    """The source, its base, and so on."""
    yield source
    while isinstance(source, (Attribute, Item)):
        yield (source := source.base)


def is_in_arguments(source: Source) -> bool:
    """Whether it is an argument, or lies in one as a batch's tensors do."""
    links = list(chain(source))
    attributes = sum(isinstance(link, Attribute) for link in links)
    return isinstance(links[-1], Argument) and attributes <= 1
