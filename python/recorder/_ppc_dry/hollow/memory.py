"""Follows the live device memory of this process, and remembers what its peak was made of."""

import collections
import functools
import os
import sys
from types import CodeType
from typing import Any

import torch

from _ppc_dry import facts, hub, progress
from _ppc_dry.hollow import places

_GRAIN = 512  # PyTorch's CUDA allocator rounds every block up to this.
_LINES_SHOWN = 5
_SMALLEST_TRACED = 1 << 16


class Allocation:
    __slots__ = ("born", "code", "instruction", "kind", "ledger", "size")

    def __init__(self, ledger: "Ledger", size: int, born: int) -> None:
        self.ledger = ledger
        self.size = size
        self.born = born
        # What it is for often shows only later, when a module or an optimizer holds it.
        self.kind = (
            "temporaries of backward"
            if progress.in_backward()
            else "activations"
            if progress.module_depth
            else "other"
        )
        # Small blocks are many, and explain no peak.
        self.code: CodeType | None = None
        if size >= _SMALLEST_TRACED:
            frame = sys._getframe(4)
            while _is_plumbing(frame.f_code.co_filename) and frame.f_back is not None:
                frame = frame.f_back
            self.code, self.instruction = frame.f_code, frame.f_lasti  # A line is slow to find.

    def place(self) -> tuple[str, int] | None:
        return self.code and (self.code.co_filename, _line_of(self.code, self.instruction))


@functools.cache
def _is_plumbing(file: str) -> bool:
    return file.startswith((os.path.dirname(torch.__file__) + os.sep, hub.folder()))


def _line_of(code: CodeType, instruction: int) -> int:
    lines = (line for start, stop, line in code.co_lines() if start <= instruction < stop)
    return next(lines, None) or code.co_firstlineno


class Ledger:
    """The books of one device."""

    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self.recent_peak = 0  # since the script last reset its statistics
        self._limit = hub.settings()["device"]["memory_bytes"]
        self._clock = 0
        self._alive: set[Allocation] = set()
        self._peak_clock = 0
        self._peak_step = 0
        self._freed_since_peak: list[Allocation] = []
        self._at_peak: Allocation | None = None
        self.pid = 0  # of the process that allocated; a loader's worker inherits the books

    def allocate(self, size: int) -> Allocation:
        self._clock += 1
        allocation = Allocation(self, -(-size // _GRAIN) * _GRAIN, self._clock)
        self._alive.add(allocation)
        self.live += allocation.size
        if self.live > self.recent_peak:
            self.recent_peak = self.live
        if self.live > self.peak:
            if self.peak <= self._limit < self.live and self._limit:
                hub.tell(
                    "out_of_memory",
                    frames=facts.here(),
                    step=progress.steps_done,
                    requested=allocation.size,
                    live=self.live - allocation.size,
                )
            self.peak, self._peak_clock = self.live, self._clock
            if allocation.code is not None:
                self._at_peak = allocation
            self._peak_step = progress.steps_done
            self._freed_since_peak.clear()
            self.pid = os.getpid()
        return allocation

    def free(self, allocation: Allocation) -> None:
        self._alive.discard(allocation)
        self.live -= allocation.size
        if allocation.born <= self._peak_clock:
            self._freed_since_peak.append(allocation)

    def describe_peak(self) -> dict[str, Any]:
        parts: collections.Counter[str] = collections.Counter()
        lines: collections.Counter[tuple[str, int]] = collections.Counter()
        for each in {*self._alive, *self._freed_since_peak}:
            if each.born <= self._peak_clock:
                parts[each.kind] += each.size
                if place := each.place():
                    lines[place] += each.size
        place = self._at_peak.place() if self._at_peak else None
        return {
            "peak": self.peak,
            "step": self._peak_step,
            "frames": [{"file": place[0], "line": place[1], "function": ""}] if place else [],
            "parts": dict(parts.most_common()),
            "lines": [
                {"file": file, "line": line, "bytes": size}
                for (file, line), size in lines.most_common(_LINES_SHOWN)
            ],
        }


ledgers: dict[int, Ledger] = collections.defaultdict(Ledger)  # by the device's index


def sum_of_peaks() -> int:
    return sum(each.peak for each in list(ledgers.values()))


def report() -> None:
    used = {index: each for index, each in list(ledgers.items()) if each.pid == os.getpid()}
    if used:
        fullest = max(used.values(), key=lambda each: each.peak)
        devices = {places.name_of(index): each.peak for index, each in used.items()}
        hub.tell("memory", **fullest.describe_peak(), devices=devices)
