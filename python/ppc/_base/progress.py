"""Tells the user how far long work has come, and what came of it."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

_PAUSE_SECONDS = 5.0  # before the first line, and between two


def tell(text: str) -> None:
    """Only rank 0 prints."""
    if (dist.get_rank() if dist.is_initialized() else os.environ.get("RANK", "0")) in (0, "0"):
        print(f"ppc: {text}", file=sys.stderr, flush=True)


@contextmanager
def progress(work: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives `report(done, label)`, to call before each part. Only rank 0 prints."""
    start = latest = time.monotonic()

    def say(text: str) -> None:
        print(f"ppc: {work}: {text}, {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)

    def report(done: int, label: str = "") -> None:
        nonlocal latest
        if os.environ.get("RANK", "0") == "0" and time.monotonic() - latest >= _PAUSE_SECONDS:
            latest = time.monotonic()
            say(f"{done} of {total}" + (f" (at {label})" if label else ""))

    yield report
    if latest != start:
        say("done")
