"""Counts the steps of a job, from the calls of its optimizers."""

import weakref
from typing import Any


class StepCounter:
    """ZeRO calls its optimizer for one part of the parameters after another, all in one step."""

    def __init__(self) -> None:
        self._counts: Any = weakref.WeakKeyDictionary()  # of each optimizer
        self._parts: Any = weakref.WeakKeyDictionary()  # that it has updated in its latest step

    def note_backward(self) -> None:
        self._parts.clear()

    def count(self, optimizer: Any) -> int:
        """How many steps this optimizer has made, with the call that it has just made."""
        part = tuple(id(each) for group in optimizer.param_groups for each in group["params"][:1])
        if part in self._parts.get(optimizer, {part}):
            self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
            self._parts[optimizer] = set()
        self._parts[optimizer].add(part)
        return int(self._counts[optimizer])
