"""Looks into the containers and plain objects of the user's code, and makes changed copies."""

import argparse
import contextlib
import copy
import enum
import functools
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

COLLECTIONS = (list, deque, set)
ABSENT: Any = object()  # the value of an entry that does not exist
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "ppc", "_pytest"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_CONCURRENT = {"threading", "queue", "_queue", "multiprocessing", "asyncio", "socket"}
_RESOURCES = _CONCURRENT | {"_thread", "_io", "logging"}
_VALUES = (str, bytes, int, float)
_DEPTH = 4

Contents = dict[Any, Any]


def same(first: Any, second: Any) -> bool:
    """Numbers, text and bytes may be made anew each time."""
    kind = type(first)
    return first is second or (kind in _VALUES and kind is type(second) and first == second)


def is_identical(first: Contents, second: Contents) -> bool:
    return (
        len(first) == len(second)
        and all(map(operator.is_, first.values(), second.values()))
        and all(map(operator.is_, first, second))
    )


def differences(before: Contents, after: Contents) -> Contents:
    """The entries that are new, were replaced, or are now `ABSENT`."""
    if is_identical(before, after):
        return {}
    changed = {key: each for key, each in after.items() if not same(before.get(key, ABSENT), each)}
    return changed | {key: ABSENT for key in before if key not in after}


def in_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_record(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (torch.Tensor, types.ModuleType, type, enum.Enum)):
        return False
    known = issubclass(kind, (nn.Module, *_NAMESPACES)) or not in_library(kind.__module__)
    return known and (kind.__dictoffset__ != 0 or issubclass(kind, threading.local))


@functools.lru_cache(1024)
def _slots_of(kind: Any) -> dict[str, Any]:
    return {
        name: each
        for base in kind.__mro__
        if "__slots__" in vars(base) and not in_library(base.__module__)
        for name, each in vars(base).items()
        if type(each) is types.MemberDescriptorType
    }


def has_slots(value: Any) -> bool:
    kind: Any = type(value)
    return hasattr(kind, "__slots__") and bool(_slots_of(kind))


def read_slots(value: Any) -> Contents:
    kind: Any = type(value)
    contents = {}
    for name, slot in _slots_of(kind).items():
        with contextlib.suppress(AttributeError):
            contents[name] = slot.__get__(value)
    return contents


def _packages_in(record: Any) -> set[str]:
    kinds = {type(record), *map(type, vars(record).values())}
    return {str(kind.__module__).partition(".")[0] for kind in kinds}


def is_helper(value: Any) -> bool:
    """Plain state, unlike a trainer, which holds modules, or a logger, which may have threads."""
    return (
        is_record(value)
        and not any(issubclass(type(each), nn.Module) for each in (value, *vars(value).values()))
        and _packages_in(value).isdisjoint(_RESOURCES - {"logging"})
    )


def has_threads(record: Any) -> bool:
    return not _packages_in(record).isdisjoint(_CONCURRENT)


def holds_resource(value: Any) -> bool:
    """Such as a module or an open file, which is set up once."""
    return any(
        issubclass(kind, types.ModuleType) or str(kind.__module__).partition(".")[0] in _RESOURCES
        for kind in set(map(type, members([value])))
    )


def members(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    """The values, with containers and plain objects taken apart."""
    for value in values:
        parts = _parts_of(value) if depth > 0 else None
        if parts is None:
            yield value
        else:
            yield from members(parts.values(), depth - 1)


def map_members(value: Any, change: Callable[[Any], Any], depth: int = _DEPTH) -> Any:
    """Copies only what holds a changed member."""
    parts = _parts_of(value) if depth > 0 else None
    if parts is None:
        return change(value)
    return _with_parts(
        value, parts, {k: map_members(v, change, depth - 1) for k, v in parts.items()}
    )


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Opens only tuples, which cannot be changed where they are."""
    if issubclass(type(value), torch.Tensor):
        return change(value)
    if not issubclass(type(value), tuple):
        return value
    parts = dict(enumerate(value))
    return _with_parts(value, parts, {k: map_tensors(v, change) for k, v in parts.items()})


def _parts_of(value: Any) -> Contents | None:
    # Not isinstance, which a lazy proxy would answer by loading what it stands for.
    kind = type(value)
    if issubclass(kind, dict):
        return dict(dict.items(value))
    if issubclass(kind, (tuple, *COLLECTIONS)):
        return dict(enumerate(value))
    if is_record(value):
        return dict(vars(value))
    return read_slots(value) if has_slots(value) else None


def _with_parts(value: Any, before: Contents, after: Contents) -> Any:
    changed, kind = differences(before, after), type(value)
    if not changed:
        return value
    if issubclass(kind, tuple):
        return getattr(kind, "_make", kind)(after.values())
    if issubclass(kind, set):
        return kind(after.values())
    result = copy.copy(value)
    assign: Any = kind.__setitem__ if issubclass(kind, (dict, list, deque)) else object.__setattr__
    for key, member in changed.items():
        assign(result, key, member)
    return result
