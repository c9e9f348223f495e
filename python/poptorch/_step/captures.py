"""A module's captures, by the signature of their arguments."""

import collections
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from poptorch._step.form import Form
from poptorch._step.host.journal import Journal
from poptorch._step.host.script import Step
from poptorch._step.host.trees import Followed, is_dense
from poptorch._step.micro_batch import Captured, capture
from poptorch._step.reads import all_attributes
from poptorch._step.settings import RunSettings
from poptorch._step.signatures import signature_of
from poptorch._step.variants import Variant, Variants
from tremula.errors import Error, strict
from tremula.log import WarnOnce
from tremula.torch import private
from tremula.torch.failures import explaining_failures
from tremula.torch.fallback import tensors_in
from tremula.torch.state.export import MicroBatch

Arguments = tuple[Any, ...]

_MANY_VARIANTS = 8

before_capture: collections.OrderedDict[int, Callable[[], Any]] = collections.OrderedDict()
after_capture: collections.OrderedDict[int, Callable[[], Any]] = collections.OrderedDict()


class Planned(NamedTuple):
    """A micro-batch whose Python has been done."""

    variant: Variant
    step: Step
    mark: int  # of the journal, before it


class Captures:
    def __init__(
        self,
        module: torch.nn.Module,
        forward: Callable[..., Any],
        trains: bool,
        form: Form,
        warn: WarnOnce,
    ) -> None:
        self._module, self._forward, self._trains = module, forward, trains
        self._form, self._warn = form, warn
        self._followed, self._attributes = self._first_followed(), set[str]()
        self._variants: dict[Any, Variants] = {}
        self._further_variants = 0
        self.generation = 0  # rises when all captures so far are outdated
        self.obstacle: tuple[str, str | None] = "", None  # why Python last went another way

    def _first_followed(self) -> Followed:
        """A front end's module may know what will change, which saves a capture."""
        expected = getattr(type(self._module), "_expected_changes", None)
        return expected(self._module) if expected else Followed()

    def signature(self, arguments: Arguments, tensors: list[torch.Tensor]) -> Any:
        return signature_of(arguments, tensors, self._attributes)

    def latest(self, signature: Any) -> Variant | None:
        return variants.latest if (variants := self._variants.get(signature)) else None

    def clear(self) -> None:
        self._variants.clear()
        self.generation += 1

    def start_over(self) -> None:
        self.clear()
        self._followed = self._first_followed()

    def keep_only(self, signatures: Collection[Any]) -> None:
        self._variants = {key: x for key, x in self._variants.items() if key in signatures}

    def forget(self, signature: Any) -> None:
        self._variants.pop(signature, None)

    def follow_changed_numbers(self) -> None:
        """Those that the host has changed become data."""
        while self._form.changed_numbers:
            place = self._form.changed_numbers.pop()
            self._followed.places[place.key] = place
            self.clear()

    def adopt(self, arguments: Arguments, micro_batch: MicroBatch) -> None:
        """One from an export, of which nothing says what it has read."""
        self._variants[self.signature(arguments, [])] = Variants(Variant(micro_batch, None))
        with self._form.kept_settings(), private.without_function_hooks():
            places = all_attributes(self._module)
            values = [x.get() for x in places if x.name not in private.MODULE_REGISTRIES]
            tensors = [x for x in tensors_in(values) if type(x) is torch.Tensor and is_dense(x)]
            self._form.add(places, tensors)

    def variants(self, arguments: Arguments, settings: RunSettings) -> Variants:
        if variants := self._variants.get(self.signature(arguments, tensors := list[Any]())):
            return variants
        if self._variants:
            shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
            change = f"The arguments (now {shapes}) differ in shape, type or a constant from before"
            if strict():
                raise Error(f"{change}. Call destroy() first, or unset TREMULA_STRICT.")
            self._warn(
                "signature",
                f"{change}, so `forward` is captured for each such change, and may be compiled.",
            )
        variants = Variants(self._variant(arguments, settings))
        self._variants[self.signature(arguments, [])] = variants
        return variants

    def without_python(self, arguments: Arguments, settings: RunSettings) -> Variant:
        """One that has Python's present values as constants."""
        return Variant(self._capture(arguments, settings, None).micro_batch, None)

    def _variant(self, arguments: Arguments, settings: RunSettings) -> Variant:
        size = self._followed.size(), len(self._attributes)
        try:
            captured = self._capture(arguments, settings, None if strict() else self._followed)
            self._attributes |= captured.attributes
        finally:
            if size != (self._followed.size(), len(self._attributes)):
                self.clear()
        with self._form.kept_settings(), private.without_function_hooks():
            self._form.add(captured.reads, captured.constants, captured.unguarded)
        return Variant(captured.micro_batch, captured.script)

    def _capture(
        self, arguments: Arguments, settings: RunSettings, followed: Followed | None
    ) -> Captured:
        for hook in list(before_capture.values()):
            hook()
        with self._form.kept_settings(), private.on_the_cpu(), explaining_failures():
            module, forward = self._module, self._forward
            captured = capture(module, forward, arguments, settings, self._trains, followed)
        for message, line in captured.warnings:
            self._warn(message, message, line)
        for hook in list(after_capture.values()):
            hook()
        return captured

    def plan(
        self, arguments: Arguments, settings: RunSettings, count: int, changes: Journal
    ) -> list[Planned]:
        """Does Python's share of so many micro-batches."""
        planned: list[Planned] = []
        while len(planned) < count:
            if not planned:
                variants = self.variants(arguments, settings)
                generation = self.generation
            mark = changes.mark()
            if not (found := variants.run(changes)):
                found = self._run_new_variant(variants, arguments, settings, changes)
            if self.generation != generation:  # the earlier ones took something for a constant
                changes.undo()
                planned.clear()
                continue
            variant, step = found
            is_steady = variant.script and variant.script.is_steady
            planned += [Planned(variant, step, mark)] * (count - len(planned) if is_steady else 1)
        return planned

    def _run_new_variant(
        self, variants: Variants, arguments: Arguments, settings: RunSettings, changes: Journal
    ) -> tuple[Variant, Step]:
        cause, line = self.obstacle = variants.obstacle
        self._further_variants += 1
        if self._further_variants == _MANY_VARIANTS:
            self._warn(
                "variants",
                f"`forward` needs the very value of {cause}, so it is captured again for each "
                "new one, which is slow. Use the number only in arithmetic and with tensors.",
                line,
            )
        variants.add(self._variant(arguments, settings))
        if not (found := variants.run(changes)):
            raise Error(
                f"`forward` depends on {cause}, which changed while it was being compiled. If "
                "another thread draws from the same generator, give each its own.",
                line,
            )
        return found
