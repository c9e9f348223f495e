"""PopTorch reports many mistakes as AssertionError, and programs catch that."""

from tremula.errors import located


def expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(located(message))


def expect_count(name: str, value: object) -> None:
    expect(isinstance(value, int) and value > 0, f"{name} takes a positive integer, not {value!r}.")
