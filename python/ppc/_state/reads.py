"""Sees which attributes of its modules and helper objects a layer's code reads."""

import functools
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ppc._base.errors import PACKAGE_FOLDER
from ppc._base.fingerprints import IDENTITY
from ppc._state.objects import in_library

_ALL = "__dict__"
_GIVE_ALL = {_ALL, "__getstate__", "__reduce__", "__reduce_ex__"}
_GO_AROUND = {"__getattribute__", "getattr_static"}
# These look only at the tables of parameters, buffers and submodules, which always count.
_BOOKKEEPING = {
    getattr(nn.Module, name).__code__
    for name in (
        *("__getattr__", "__setattr__", "__delattr__", "register_buffer", "register_parameter"),
        *("named_children", "named_modules"),
    )
}
# Not in the closures below, where a search for the layer's containers would find it.
_NAMES: dict[type, set[str]] = {}


@dataclass(frozen=True)
class Reads:
    """The names that were read on any object of each class. For other classes, all count."""

    names: frozenset[tuple[type, frozenset[str]]]

    @functools.cached_property
    def _by_class(self) -> dict[type, frozenset[str]]:
        return dict(self.names)

    def counts(self, owner: Any, name: str) -> bool:
        read = self._by_class.get(type(owner), (_ALL,))
        return name in read or (_ALL in read and name != IDENTITY)


@contextmanager
def noting_reads(kinds: Iterable[type]) -> Iterator[list[Reads]]:
    """The list gets its one member at the end."""
    result: list[Reads] = []
    watched: list[Any] = list(filter(_can_watch, kinds))
    hashed = [kind for kind in watched if kind.__hash__ is object.__hash__]
    try:
        for kind in watched:
            _watch(kind, kind in hashed)
        yield result
    finally:
        result.append(Reads(frozenset((kind, frozenset(x)) for kind, x in _NAMES.items())))
        for kind in _NAMES:
            type.__delattr__(kind, "__getattribute__")
            if kind in hashed:
                type.__delattr__(kind, "__hash__")
        _NAMES.clear()


def _can_watch(kind: Any) -> bool:
    if kind is types.SimpleNamespace or issubclass(kind, torch.jit.ScriptModule):
        return False
    if kind.__getattribute__ is not object.__getattribute__:
        return False
    own = (base for base in kind.__mro__ if not in_library(base.__module__))
    members = (getattr(x, "fget", x) for base in own for x in vars(base).values())
    codes = (each.__code__ for each in members if type(each) is types.FunctionType)
    return all(_GO_AROUND.isdisjoint(code.co_names) for code in codes) and (
        issubclass(kind, nn.Module) or not in_library(kind.__module__)
    )


def _is_bookkeeping() -> bool:
    code = sys._getframe(2).f_code
    return code in _BOOKKEEPING or code.co_filename.startswith(PACKAGE_FOLDER)


def _watch(kind: Any, hashes: bool) -> None:
    def read(owner: Any, name: str) -> Any:
        if name not in _GIVE_ALL:
            _NAMES.get(kind, set()).add(name)
        elif not _is_bookkeeping():
            _NAMES.get(kind, set()).add(_ALL)
        return super(kind, owner).__getattribute__(name)

    def hash_of(owner: Any) -> int:
        """As for `TABLE[self]`, or a method under lru_cache."""
        if not _is_bookkeeping():
            _NAMES.get(kind, set()).add(IDENTITY)
        return object.__hash__(owner)

    _NAMES[kind] = set()
    type.__setattr__(kind, "__getattribute__", read)
    if hashes:
        type.__setattr__(kind, "__hash__", hash_of)
