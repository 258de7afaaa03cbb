"""Lists the lines that read a stand-in on the host, where it can steer the script."""

import collections
import dis
import functools
import math
import sys
from types import CodeType, FrameType
from typing import Any

from _ppc_log import module_of, telling_frames
from _ppc_patches import wrap

from _ppc_dry import facts, hub
from _ppc_dry.hollow import overflow, places
from _ppc_dry.hollow.values import WRITTEN, Value

_WORDS_OF_A_TEST = {"isnan", "isinf", "isfinite", "inf", "nan", "bound"}
_LINES_OF_A_TEST = 8  # How far after a read its test, or the error that it causes, may stand.
_is_finite = math.isfinite  # before it is replaced
_LIBRARIES = ("torch.", "_ppc", "numpy.")

_told: set[tuple[tuple[CodeType, int], ...]] = set()
# Of the latest read: the line that each function was at.
_latest: dict[CodeType, int] = {}
_numbers_read: collections.deque[float] = collections.deque(maxlen=64)


@functools.cache
def _tests_in(code: CodeType) -> list[tuple[int, str]]:
    """A float cannot be followed, so look for `isnan(x)`, `x == inf`, `x != x` or `x > 9`."""
    steps = list(dis.get_instructions(code))
    tests = []
    for index, step in enumerate(steps):
        word = step.argval.lower().lstrip("+-") if isinstance(step.argval, str) else ""
        if step.opname == "COMPARE_OP" and _loads_twice(steps[index - 2 : index]):
            word = "nan"
        elif step.opname == "COMPARE_OP" and word in (">", ">="):
            word = "bound"
        if step.positions and step.positions.lineno and word in _WORDS_OF_A_TEST:
            tests.append((step.positions.lineno, word))
    return tests


def _tests_after(stack: list[tuple[FrameType, int]]) -> list[str]:
    """The tests that follow a read, in the functions that led to it. A bound is on its own line."""
    return [
        word
        for frame, line in stack
        if not module_of(frame).startswith(_LIBRARIES)
        for test, word in _tests_in(frame.f_code)
        if 0 <= test - line <= (0 if word == "bound" else _LINES_OF_A_TEST)
    ]


def _loads_twice(steps: list[dis.Instruction]) -> bool:
    if steps[-1].opname.count("LOAD_FAST") == 2:  # Python 3.13 loads two at once.
        return len(set(steps[-1].argval)) == 1
    return steps[0].opname.startswith("LOAD_") and len({each.argrepr for each in steps}) == 1


def note(what: str, value: Value, is_float: bool = False) -> None:
    if not value.stand_in or places.is_called_by_ppc():
        return
    stack = facts.stack()
    key = tuple((frame.f_code, line) for frame, line in stack)
    _latest.clear()
    _latest.update(reversed(key))
    if key not in _told:
        _told.add(key)
        hub.tell("read", frames=telling_frames(stack), what=what)
    if is_float and _tests_after(stack):
        overflow.note_test(value.overflowed)


def _overflow_to_be_seen() -> float:
    tests = _tests_after(facts.stack())
    return math.inf if tests and tests[0] in ("inf", "isinf", "bound") else math.nan


def hand_out(number: Any, value: Value) -> Any:
    """Arithmetic on stand-ins may happen to overflow, which says nothing about the job."""
    if not value.stand_in or not isinstance(number, float):
        return number
    if not _is_finite(number):
        number = _overflow_to_be_seen() if value.overflowed else 1.0
    if not number.is_integer():  # Any script has a 1.0 of its own.
        _numbers_read.append(number)
    return number


def value_of(number: float) -> Value | None:
    """If this number seems to be a stand-in that was read lately."""
    overflowed = overflow.is_second_pass and not _is_finite(number)
    if number in _numbers_read or (overflowed and not all(map(_is_finite, _numbers_read))):
        return Value(WRITTEN, stand_in=True, from_model=True, overflowed=overflowed)
    return None


def led_to(code: CodeType, line: int) -> bool:
    """Whether the latest read was just before this line, in its function."""
    return code in _latest and 0 <= line - _latest[code] <= _LINES_OF_A_TEST


def _test_of_a_number(test: Any, number: Any) -> Any:
    """Finds the tests that stand far from the read, as in a helper."""
    number = float(number) if hasattr(number, "is_sparse") else number
    value = value_of(number) if isinstance(number, float) else None
    if value is not None and not module_of(sys._getframe(2)).startswith(_LIBRARIES):
        overflow.note_test(value.overflowed)
        if value.overflowed:  # It stands for an infinity too.
            return test.__name__ != "isfinite"
    return test(number)


def install() -> None:
    for name in ("isnan", "isinf", "isfinite"):
        wrap(math, name, _test_of_a_number)
