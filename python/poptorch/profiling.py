"""Named spans of host time. They show in PyTorch's profiler."""

from typing import Any

from torch.profiler import record_function


class Channel:
    def __init__(self, name: str) -> None:
        self._name = name

    def tracepoint(self, name: str) -> record_function:
        return record_function(f"{self._name}.{name}")

    def instrument(self, obj: Any, *methods: str) -> Any:
        """Puts a span around each call of these methods of the object."""
        for method in methods:
            setattr(obj, method, self.tracepoint(method)(getattr(obj, method)))
        return obj
