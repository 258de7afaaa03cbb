"""Finds where a layer's code can store things: attributes, containers, globals and caches."""

import functools
import gc
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ppc import _generators
from ppc._layers import Layer
from ppc._objects import (
    COLLECTIONS,
    Contents,
    differences,
    in_library,
    is_helper,
    is_record,
    members,
)

_CONTAINERS = (dict, tuple, *COLLECTIONS)
_PLAIN = {str, int, float, bool, type(None), torch.Tensor, nn.Parameter}
_MEMOIZED = type(functools.cache(print))
_SCRIPTED = torch.jit._script.OrderedDictWrapper
_MACHINERY = vars(nn.Module()).keys() - {"_parameters", "_buffers"}
# A loss function may be a method of the trainer, and so reach the whole dataset.
_MOST_OBJECTS = 20_000
_MOST_MEMBERS = 5_000
_MOST_HELPERS = 1_000

Slot = tuple[int, Any]  # names one entry, whichever search found its place


@dataclass(eq=False)
class Place:
    """A dict, class, closure's cell, list, deque, set, generator, or function under lru_cache."""

    holder: Any
    name: str  # of the variable or attribute that led to it
    own: bool  # part of the layer's modules, or of their helper objects
    takes_results: bool = False  # A run on fake tensors left some here, so a real run would too.

    @property
    def holds_values(self) -> bool:
        """Whether the layer's tensors may be among its entries."""
        if isinstance(self.holder, _CONTAINERS):
            return len(self.holder) <= _MOST_MEMBERS
        return isinstance(self.holder, _SCRIPTED)

    def slot(self, key: Any) -> Slot:
        return id(self.holder), key

    def read(self) -> Contents:
        if isinstance(self.holder, dict):
            return dict(dict.items(self.holder))
        if isinstance(self.holder, type):
            return dict(vars(self.holder))
        if isinstance(self.holder, types.CellType):
            return dict(zip([self.name], gc.get_referents(self.holder), strict=False))
        if isinstance(self.holder, _MEMOIZED):
            return dict(enumerate(members(gc.get_referents(self.holder))))
        if isinstance(self.holder, _generators.KINDS):
            return {"state": _generators.state_of(self.holder)}
        return dict(
            self.holder.items() if type(self.holder) is _SCRIPTED else enumerate(self.holder)
        )

    def write(self, contents: Contents) -> None:
        """A memoized function can only be emptied."""
        holder = self.holder
        if isinstance(holder, _generators.KINDS):
            _generators.set_state(holder, contents["state"])
            return
        present = self.read()
        changed, added = differences(present, contents), present.keys() - contents.keys()
        if not (changed or added):
            return
        if isinstance(holder, dict | _SCRIPTED):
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


def find_places(layer: Layer) -> list[Place]:
    search = _Search()
    search.follow([("", vars(module)) for module in layer.modules()], own=True)
    search.follow([("", each) for each in (layer.loss_fn, *layer.modules())], own=False)
    return search.places


def find_state(modules: list[nn.Module]) -> list[Place]:
    """The modules' own places, less their hooks, and the global generators."""
    search = _Search()
    attributes = (item for module in modules for item in vars(module).items())
    roots = [("", each) for each in _generators.GLOBAL]
    search.follow(roots + [item for item in attributes if item[0] not in _MACHINERY], own=True)
    return [Place(vars(module), "", own=True) for module in modules] + search.places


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
        self._helpers = 0

    def follow(self, roots: list[tuple[str, Any]], own: bool) -> None:
        self._open.extend(roots + self._deferred)
        while self._open and (own or len(self._seen) < _MOST_OBJECTS):
            name, value = self._open.popleft()
            if type(value) in _PLAIN:
                continue
            if issubclass(type(value), _CONTAINERS):
                self._container(name, value, own)
            elif own:
                self._own_object(name, value)
            elif self._is_new(value):
                self._open.extend(self._parts(name, value))

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def _own_object(self, name: str, value: Any) -> None:
        if type(value) is _SCRIPTED or issubclass(type(value), _generators.KINDS):
            if self._is_new(value):
                self.places.append(Place(value, name, own=True))
            return
        self._deferred.append((name, value))
        if self._helpers < _MOST_HELPERS and is_helper(value):
            self._helpers += 1
            self._open.append((name, vars(value)))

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
            yield from ((name, each) for each in gc.get_referents(value))
        elif kind in (types.MethodType, functools.partial, staticmethod, classmethod, property):
            yield from ((name, each) for each in gc.get_referents(value))
        elif issubclass(kind, type) and not in_library(value.__module__):
            self.places.append(Place(value, name, own=False))
            yield from (*vars(value).items(), *((name, base) for base in value.__bases__))
        elif is_record(value):
            yield from ((name, vars(value)), (name, kind))

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
        yield from (
            (code.co_name, each) for each in (function.__defaults__, function.__kwdefaults__)
        )
        names, spaces = sorted(_names_in(code)), [function.__globals__]
        for space in spaces:
            if in_library(space.get("__name__")):
                continue
            if self._is_new(space):
                self.places.append(Place(space, "", own=False))
            for name in filter(space.__contains__, names):
                if not issubclass(type(space[name]), types.ModuleType):
                    yield name, space[name]
                elif all(vars(space[name]) is not each for each in spaces):
                    spaces.append(vars(space[name]))
