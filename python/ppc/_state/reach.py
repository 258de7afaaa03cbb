"""Finds what a layer's code can reach: attributes, collections, globals and caches."""

import contextvars
import functools
import gc
import os
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ppc._base.layers import Layer
from ppc._state import generators
from ppc._state.containers import ARRAYS, ITERATORS, MEMOIZED, MOST_MEMBERS, SCRIPTED, Container
from ppc._state.objects import COLLECTIONS, has_slots, has_threads, in_library, is_helper, is_record

_CONTAINERS = (dict, tuple, *COLLECTIONS)
_PLAIN = {str, int, float, bool, type(None)}
_WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property)
_MACHINERY = vars(nn.Module()).keys() - {"_parameters", "_buffers"}
_HOOKS = {name for name in _MACHINERY if "hook" in name}
# A loss function may be a method of the trainer, and so reach the whole dataset.
_MOST_OBJECTS = 20_000
_MOST_HELPERS = 1_000
_LARGEST_ARRAY_BYTES = 1 << 20
# What code uses without naming it.
_IMPLIED = {"forward", "backward", "setup_context", "_buffers", "_modules"}
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")

_Found = tuple[str, Any]  # a value, and the name that led to it


def find_containers(layer: Layer) -> list[Container]:
    return _search_all(_Search(), layer)


def find_state(modules: list[nn.Module]) -> list[Container]:
    """The modules' own containers, less their hooks, and the global generators."""
    search = _NamedSearch()
    attributes = (item for module in modules for item in vars(module).items())
    roots = [("", each) for each in generators.GLOBAL]
    search.follow(roots + [item for item in attributes if item[0] not in _MACHINERY], own=True)
    return [Container(vars(module), "", own=True) for module in modules] + search.containers


def find_shared_state(layer: Layer, installed: bool) -> list[Container]:
    """The other containers that the layer's code names. Installed packages name many."""
    return [
        container for container in _search_all(_NamedSearch(installed), layer) if not container.own
    ]


def _search_all(search: "_Search", layer: Layer) -> list[Container]:
    own = [("", each) for each in (*map(vars, layer.modules()), *generators.GLOBAL)]
    search.follow(own, own=True)
    search.follow([("", each) for each in (layer.loss_fn, *layer.modules())], own=False)
    return search.containers


@functools.lru_cache(8192)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """With the strings, which may be given to `getattr` or `import_module`."""
    names = set(code.co_names)
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            names.update(_names_in(each))
        elif isinstance(each, str) and each.replace(".", "_").isidentifier():
            names.add(each)
    return tuple(sorted(names))


def _is_users(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType) and not in_library(vars(value).get("__name__"))


def _is_installed(code: Any) -> bool:
    """For a function or a class."""
    space = code.__globals__ if type(code) is types.FunctionType else {}
    module = sys.modules.get(space.get("__name__", code.__module__))
    return not {"site-packages", "dist-packages"}.isdisjoint(
        str(getattr(module, "__file__", "")).split(os.sep)
    )


class _Search:
    """Breadth first, so that the limit cuts off only what is far from the layer."""

    def __init__(self) -> None:
        self.containers: list[Container] = []
        self._seen: dict[int, Any] = {}
        self._open: deque[_Found] = deque()
        self._deferred: list[_Found] = []
        self._helpers = 0
        self._names = set(_IMPLIED)
        self._waiting: dict[str, list[_Found]] = {}

    def follow(self, roots: list[_Found], own: bool) -> None:
        self._open.extend(roots + self._deferred)
        while self._open and (own or len(self._seen) < _MOST_OBJECTS):
            name, value = self._open.popleft()
            kind = type(value)
            if kind in _PLAIN or (name in _HOOKS and not own and not value):
                continue
            if issubclass(kind, _CONTAINERS):
                self._container(name, value, own)
            elif issubclass(kind, torch.Tensor):
                self._tensor(name, value, own)
            elif issubclass(kind, ARRAYS):
                self._array(name, value, own)
            elif own:
                self._own_object(name, value)
            elif self._is_new(value):
                self._open.extend(self._parts(name, value))

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def _add(self, holder: Any, name: str, own: bool = False) -> Container:
        self.containers.append(Container(holder, name, own))
        return self.containers[-1]

    def _tensor(self, name: str, value: torch.Tensor, own: bool) -> None:
        if self._is_new(value):
            self._add(value, name, own)

    def _array(self, name: str, value: Any, own: bool) -> None:
        plain = value.flags.writeable and not value.dtype.hasobject
        if plain and 0 < value.nbytes <= _LARGEST_ARRAY_BYTES and self._is_new(value):
            self._add(value, name, own)

    def _own_object(self, name: str, value: Any) -> None:
        if type(value) is SCRIPTED or issubclass(type(value), generators.KINDS):
            if self._is_new(value):
                self._add(value, name, own=True)
            return
        self._deferred.append((name, value))
        if self._helpers < _MOST_HELPERS and is_helper(value):
            self._helpers += 1
            self._open.append((name, vars(value)))

    def _container(self, name: str, value: Any, own: bool) -> None:
        if not self._is_new(value):
            return
        if not isinstance(value, tuple):
            self._add(value, name, own)
        if not own and not in_library(type(value).__module__):
            self._open.append((name, type(value)))
        if len(value) > MOST_MEMBERS:
            return
        if isinstance(value, dict):
            entries = tuple(dict.items(value))
            self._open.extend((key if type(key) is str else name, each) for key, each in entries)
        else:
            self._open.extend((name, each) for each in tuple(value))

    def _needs_a_name(self, value: Any) -> bool:
        """Whether to follow an attribute only once some code on the way has its name."""
        return type(value) in (types.FunctionType, *_WRAPPERS)

    def _attributes(self, entries: Iterable[_Found]) -> Iterator[_Found]:
        for name, value in entries:
            special = name.startswith("__") and name not in _CONSTRUCTORS and callable(value)
            if special or name in self._names or name.isdigit() or not self._needs_a_name(value):
                yield name, value
            else:
                self._waiting.setdefault(name, []).append((name, value))

    def _record(self, name: str, value: Any) -> Iterator[_Found]:
        yield name, vars(value)

    def _namespace(self, space: dict[str, Any], names: Iterable[str]) -> None:
        if self._is_new(space):
            self._add(space, "")

    def _parts(self, name: str, value: Any) -> Iterator[_Found]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._parts_of_function(value)
        elif kind in (types.CellType, MEMOIZED):
            self._add(value, name)
            yield from ((name, each) for each in gc.get_referents(value))
        elif kind is contextvars.ContextVar:
            yield from self._add(value, value.name).read().items()
        elif kind in _WRAPPERS:
            yield from ((name, each) for each in gc.get_referents(value))
        elif kind is types.BuiltinMethodType:  # such as `log.append`
            yield name, value.__self__
        elif kind is weakref.ref:
            yield name, value()
        elif kind in ITERATORS or issubclass(kind, generators.KINDS):
            self._add(value, name)
        elif issubclass(kind, type):
            if not in_library(value.__module__):
                yield from self._attributes(self._add(value, name).read().items())
                yield from ((name, base) for base in value.__bases__)
        elif _is_users(value):  # It is kept in a variable, so any code may use it.
            entries = [(key, each) for key, each in tuple(vars(value).items()) if key[:2] != "__"]
            self._namespace(vars(value), (key for key, _ in entries))
            yield from self._attributes(each for each in entries if not _is_users(each[1]))
        else:
            yield from self._parts_of_object(name, value)

    def _parts_of_object(self, name: str, value: Any) -> Iterator[_Found]:
        if has_slots(value):
            yield from self._attributes(self._add(value, name).read().items())
        if is_record(value):
            yield from self._record(name, value)
        yield name, type(value)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[_Found]:
        code = function.__code__
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
        yield from (
            (code.co_name, each) for each in (function.__defaults__, function.__kwdefaults__)
        )
        if in_library(function.__globals__.get("__name__")):
            return
        yield code.co_name, vars(function)
        names = _names_in(code)
        self._names.update(names)
        for name in names:
            yield from self._waiting.pop(name, ())
        if "environ" in names and self._is_new(os.environ):
            self._add(os.environ, "os.environ")
        spaces: list[Any] = [function.__globals__, *map(vars, _imported(function, names))]
        for space in spaces:
            self._namespace(space, names)
            for name in filter(space.__contains__, names):
                if not issubclass(type(space[name]), types.ModuleType):
                    yield name, space[name]
                    yield from _constructors_of(space[name])
                elif _is_users(space[name]) and all(vars(space[name]) is not s for s in spaces):
                    spaces.append(vars(space[name]))


def _constructors_of(value: Any) -> list[_Found]:
    """Code that names a class may make one."""
    if not issubclass(type(value), type) or in_library(value.__module__):
        return []
    return [(name, vars(value)[name]) for name in _CONSTRUCTORS if name in vars(value)]


def _imported(function: types.FunctionType, names: Iterable[str]) -> list[Any]:
    """The modules that an import within the function may give."""
    package = function.__globals__.get("__package__")
    paths = [*names, *(f"{package}.{name}" for name in names if package)]
    return [sys.modules[path] for path in paths if _is_users(sys.modules.get(path))]


class _NamedSearch(_Search):
    """Keeps to the attributes and globals that the code names."""

    def __init__(self, installed: bool = False) -> None:
        super().__init__()
        self._installed = installed
        self._keys: dict[int, set[str]] = {}  # of each module's globals

    def _tensor(self, name: str, value: torch.Tensor, own: bool) -> None:
        if vars(value):
            super()._tensor(name, value, own)

    def _needs_a_name(self, value: Any) -> bool:
        return True

    def _parts(self, name: str, value: Any) -> Iterator[_Found]:
        kind = type(value)
        is_code = kind is types.FunctionType or issubclass(kind, type)
        if self._installed or not (is_code and _is_installed(value)):
            yield from super()._parts(name, value)
        elif kind is types.FunctionType:  # It may wrap a function of the user's.
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)

    def _record(self, name: str, value: Any) -> Iterator[_Found]:
        if not has_threads(value) and self._is_new(vars(value)):
            yield from self._attributes(self._add(vars(value), name).read().items())

    def _container(self, name: str, value: Any, own: bool) -> None:
        if name == "_modules" and not own and isinstance(value, dict):
            self._open.extend(self._attributes(value.items()))
        else:
            super()._container(name, value, own)

    def _namespace(self, space: dict[str, Any], names: Iterable[str]) -> None:
        if id(space) not in self._keys:
            self._add(space, "").keys = self._keys[id(space)] = set()
        self._keys[id(space)].update(names)
