"""The behaviour that all groups of options share."""

import copy
import difflib
from typing import Any, TypeVar

from poptorch._checks import expect
from tremula.errors import located

Group = TypeVar("Group", bound="OptionGroup")


class OptionGroup:
    """Values read back as attributes. Handing the options to a model or a loader freezes them."""

    _values: dict[str, Any]
    _frozen: bool

    def __init__(self, **defaults: Any) -> None:
        vars(self).update(_values=defaults, _frozen=False)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})
        if name in values:
            return values[name]
        nearest = difflib.get_close_matches(name, [*values, *dir(type(self))], 1)
        raise AttributeError(
            f"There is no option '{name}'." + "".join(f" Did you mean '{n}'?" for n in nearest)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # popdist and its like wrap options this way
            return super().__setattr__(name, value)
        self.set(**{name: value})

    def __call__(self, option: str) -> Any:
        expect(self.exists(option), f"There is no option '{option}'.")
        return self._values[option]

    def __repr__(self) -> str:
        parts = [f"{name}={value!r}" for name, value in self._values.items()]
        parts += map(repr, dict.fromkeys(self._groups()))
        return f"{type(self).__name__}({', '.join(parts)})"

    def __deepcopy__(self: Group, memo: dict[int, Any]) -> Group:
        """Copies are not frozen."""
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo), _frozen=False)
        return clone

    def exists(self, option: str) -> bool:
        return option in self._values

    def checkIsFrozen(self, option: str | None = None) -> None:
        if self._frozen:
            raise AttributeError(
                located(
                    "These options are frozen, since a model or a DataLoader has them. Change a "
                    ".clone() instead."
                )
            )

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            kind = type(self(name))
            expect(
                isinstance(value, int if issubclass(kind, int) else kind),
                f"Option '{name}' takes a {kind.__name__}, not {value!r}.",
            )
        self.createOrSet(**values)

    def createOrSet(self, **values: Any) -> None:
        self.checkIsFrozen()
        self._values.update(values)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def update(self, other: dict[str, Any]) -> dict[str, Any]:
        """Adds these values to `other`, and returns it."""
        other.update(self._values)
        return other

    def deleteIfExists(self, option: str) -> None:
        self.checkIsFrozen()
        self._values.pop(option, None)

    def _with(self: Group, **values: Any) -> Group:
        """What a setter does: stores, checks the types that have defaults, and chains."""
        self.set(**{name: value for name, value in values.items() if self.exists(name)})
        self.createOrSet(**values)
        return self

    def _groups(self) -> list["OptionGroup"]:
        return [member for member in vars(self).values() if isinstance(member, OptionGroup)]

    def _freeze(self, frozen: bool = True) -> None:
        vars(self)["_frozen"] = frozen
        for group in self._groups():
            group._freeze(frozen)

    def _unfreeze(self) -> None:
        self._freeze(False)
