"""Numbers that change from step to step, so that a comparison with one may come out either way.

Each keeps its value, since another might be a size or the length of a loop.
"""

import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ppc._state.objects import in_library

ASK: ContextVar[Callable[[], bool]] = ContextVar("ask")  # gives the outcome of a comparison


class UnsettledInt(int):
    pass


class UnsettledFloat(float):
    pass


_PLAIN: dict[type, type] = {UnsettledInt: int, UnsettledFloat: float}
_UNSETTLED = {plain: kind for kind, plain in _PLAIN.items()}


def unsettled(value: Any) -> Any:
    return _UNSETTLED[type(value)](value) if type(value) in _UNSETTLED else value


def settled(value: Any) -> Any:
    return _PLAIN[type(value)](value) if type(value) in _PLAIN else value


def _comparison(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compare(number: Any, *others: Any) -> Any:
        result, ask = operation(settled(number), *map(settled, others)), ASK.get(None)
        numbers = all(isinstance(each, int | float) for each in others)
        in_layer = not in_library(sys._getframe(1).f_globals.get("__name__"))
        return ask() if ask and numbers and in_layer else result

    return compare


def _arithmetic(operation: Callable[..., Any], order: int) -> Callable[..., Any]:
    return lambda *operands: unsettled(operation(*map(settled, operands[::order])))


for _kind in _PLAIN:
    setattr(_kind, "__bool__", _comparison(operator.truth))  # noqa: B010
    for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(_kind, f"__{_name}__", _comparison(getattr(operator, _name)))
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        setattr(_kind, f"__{_name}__", _arithmetic(getattr(operator, _name), 1))
        setattr(_kind, f"__r{_name}__", _arithmetic(getattr(operator, _name), -1))
