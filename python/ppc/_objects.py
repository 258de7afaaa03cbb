"""Looks into the containers and plain objects of the user's code, and makes changed copies."""

import argparse
import copy
import dataclasses
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

COLLECTIONS = (list, deque, set)
_ABSENT = object()
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "ppc"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_CONCURRENT = {"threading", "_thread", "queue", "multiprocessing", "asyncio", "socket", "_io"}
_DEPTH = 4

Contents = dict[Any, Any]


def differences(before: Contents, after: Contents) -> Contents:
    """The entries that are new or were replaced."""
    return {key: value for key, value in after.items() if before.get(key, _ABSENT) is not value}


def in_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_record(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (torch.Tensor, types.ModuleType, type)):
        return False
    known = issubclass(kind, (nn.Module, *_NAMESPACES)) or not in_library(kind.__module__)
    return known and (kind.__dictoffset__ != 0 or issubclass(kind, threading.local))


def is_helper(value: Any) -> bool:
    """Plain state, unlike a trainer, which holds modules, or a logger, which may have threads."""
    return is_record(value) and not any(
        issubclass(kind, nn.Module) or str(kind.__module__).partition(".")[0] in _CONCURRENT
        for kind in {type(value), *map(type, vars(value).values())}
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
    if dataclasses.is_dataclass(kind) and not in_library(kind.__module__):  # It has slots.
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(kind)}
    return None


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
