"""Tells the user's code when it runs on tensors with no data."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CAPTURING = ContextVar("capturing", default=False)


def is_capturing() -> bool:
    """Whether ppc is running the caller on tensors with no data, as `capture` does."""
    return _CAPTURING.get()


@contextmanager
def capturing(is_on: bool = True) -> Iterator[None]:
    token = _CAPTURING.set(is_on)
    try:
        yield
    finally:
        _CAPTURING.reset(token)
