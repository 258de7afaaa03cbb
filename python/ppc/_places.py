"""Finds where a layer's code can store things: attributes, containers, globals and caches."""

import argparse
import functools
import gc
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ppc._layers import Layer

_ABSENT = object()
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "ppc"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_COLLECTIONS = (list, deque, set)
_MEMOIZED = type(functools.cache(print))
# A loss function may be a method of the trainer, and so reach the whole dataset.
_MOST_OBJECTS = 20_000
_MOST_MEMBERS = 5_000

Contents = dict[Any, Any]


@dataclass(frozen=True, eq=False)
class Place:
    """A dict, a class, a closure's cell, a list, deque or set, or a function under lru_cache."""

    holder: Any
    name: str  # of the variable or attribute that led to it
    own: bool  # part of the layer's modules

    def read(self) -> Contents:
        if isinstance(self.holder, dict):
            return dict(dict.items(self.holder))
        if isinstance(self.holder, type):
            return dict(vars(self.holder))
        if isinstance(self.holder, types.CellType):
            return dict.fromkeys([self.name], *held) if (held := _inside(self.holder)) else {}
        if isinstance(self.holder, _MEMOIZED):
            return dict(enumerate(members(_inside(self.holder))))
        return dict(enumerate(self.holder))

    def write(self, contents: Contents) -> None:
        """A memoized function can only be emptied."""
        holder, present = self.holder, self.read()
        changed, added = differences(present, contents), present.keys() - contents.keys()
        if isinstance(holder, dict):
            for key in added:
                del holder[key]
            for key, value in changed.items():
                holder[key] = value
        elif isinstance(holder, type):
            for key in added:
                delattr(holder, key)
            for key, value in changed.items():
                setattr(holder, key, value)
        elif isinstance(holder, types.CellType):
            holder.cell_contents = contents.get(self.name)
        elif isinstance(holder, _MEMOIZED):
            holder.cache_clear()
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(contents.values())


def differences(before: Contents, after: Contents) -> Contents:
    """The entries that are new or were replaced."""
    return {key: value for key, value in after.items() if before.get(key, _ABSENT) is not value}


def members(values: Iterable[Any], depth: int = 4) -> Iterator[Any]:
    """The values, with containers and plain objects taken apart."""
    for value in values:
        inside = _members_of(value)
        if inside is None and _is_record(value):
            inside = list(vars(value).values())
        if inside is None or depth == 0:
            yield value
        else:
            yield from members(inside, depth - 1)


def find_places(layer: Layer) -> list[Place]:
    search = _Search()
    search.follow([("", vars(module)) for module in layer.modules()], own=True)
    search.follow([("", each) for each in (layer.loss_fn, *layer.modules())], own=False)
    return search.places


def _inside(holder: Any) -> list[Any]:
    return gc.get_referents(holder)


def _members_of(value: Any) -> list[Any] | None:
    # Not isinstance, which a lazy proxy would answer by loading what it stands for.
    if issubclass(type(value), dict):
        return list(dict.values(value))
    return list(value) if issubclass(type(value), (tuple, *_COLLECTIONS)) else None


def _in_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _is_record(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor | types.ModuleType | type):
        return False
    known = issubclass(kind, (nn.Module, *_NAMESPACES)) or not _in_library(kind.__module__)
    return known and (kind.__dictoffset__ != 0 or issubclass(kind, threading.local))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


class _Search:
    """Breadth first, so that the limit cuts off only what is far from the layer."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self._seen: dict[int, Any] = {}
        self._open: deque[tuple[str, Any]] = deque()
        self._deferred: list[tuple[str, Any]] = []

    def follow(self, roots: list[tuple[str, Any]], own: bool) -> None:
        self._open.extend(roots + self._deferred)
        while self._open and (own or len(self._seen) < _MOST_OBJECTS):
            name, value = self._open.popleft()
            if issubclass(type(value), (dict, tuple, *_COLLECTIONS)):
                self._container(name, value, own)
            elif own:
                self._deferred.append((name, value))
            elif self._is_new(value):
                self._open.extend(self._parts(name, value))

    def _is_new(self, value: Any) -> bool:
        if type(value) in (str, int, float, bool) or id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def _container(self, name: str, value: Any, own: bool) -> None:
        if not self._is_new(value):
            return
        if not isinstance(value, tuple):
            self.places.append(Place(value, name, own))
        if len(value) > _MOST_MEMBERS:
            return
        if isinstance(value, dict):
            self._open.extend((k if type(k) is str else name, v) for k, v in dict.items(value))
        else:
            self._open.extend((name, each) for each in value)

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._parts_of_function(value)
        elif kind in (types.CellType, _MEMOIZED):
            self.places.append(Place(value, name, own=False))
            yield from ((name, each) for each in _inside(value))
        elif kind in (types.MethodType, functools.partial, staticmethod, classmethod, property):
            yield from ((name, each) for each in _inside(value))
        elif issubclass(kind, type) and not _in_library(value.__module__):
            self.places.append(Place(value, name, own=False))
            yield from (*vars(value).items(), *((name, base) for base in value.__bases__))
        elif _is_record(value):
            yield from ((name, vars(value)), (name, kind))

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
        yield from (
            (code.co_name, each) for each in (function.__defaults__, function.__kwdefaults__)
        )
        names, spaces = sorted(_names_in(code)), [function.__globals__]
        for space in spaces:
            if _in_library(space.get("__name__")):
                continue
            if self._is_new(space):
                self.places.append(Place(space, "", own=False))
            for name in filter(space.__contains__, names):
                if not issubclass(type(space[name]), types.ModuleType):
                    yield name, space[name]
                elif all(vars(space[name]) is not each for each in spaces):
                    spaces.append(vars(space[name]))
