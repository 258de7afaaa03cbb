"""Keeps Python's cycle collector from slowing down the tracing of a model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_PER_COLLECTION = 100_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Runs make so many objects that the collector would keep searching the whole heap."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _OBJECTS_PER_COLLECTION), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
