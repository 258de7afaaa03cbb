"""Anything that holds entries which a layer's code could change, read and written in one way."""

import ast
import contextvars
import copy
import functools
import gc
import itertools
import os
import sys
import types
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ppc._state import generators
from ppc._state.objects import ABSENT, COLLECTIONS, Contents, differences, members, read_slots

MEMOIZED = type(functools.cache(print))
SCRIPTED = torch.jit._script.OrderedDictWrapper
ARRAYS: tuple[Any, ...] = (sys.modules["numpy"].ndarray,) if "numpy" in sys.modules else ()
# Those that can be copied.
ITERATORS = {itertools.count, *(type(iter(each)) for each in ([0], (0,), range(1)))}
ANY_KEY: Any = object()
MOST_MEMBERS = 5_000
_MAPPINGS = (dict, SCRIPTED, type(os.environ))

Slot = tuple[int, Any]  # names one entry, whichever search found its place


@dataclass(eq=False)
class Container:
    """A collection, class, closure's cell, context variable, generator, NumPy array, iterator or
    function under lru_cache; or the attributes of a tensor, or of an object with slots."""

    holder: Any
    name: str  # of the variable or attribute that led to it
    own: bool  # part of the layer's modules, or of their helper objects
    keys: Collection[str] | None = None  # Only these entries of a dict count.
    takes_results: bool = False  # A run on fake tensors left some here, so a real run would too.
    assigned: set[Any] = field(default_factory=set)  # keys that the layer was seen to write to

    def __post_init__(self) -> None:
        self.identity = id(self.holder)

    @property
    def is_far_dict(self) -> bool:
        """Whether it is a plain dict that no stand-in is put into."""
        return type(self.holder) is dict and not self.own and self.keys is None

    @property
    def holds_values(self) -> bool:
        """Whether the layer's tensors may be among its entries."""
        if isinstance(self.holder, (dict, *COLLECTIONS)):
            return len(self.holder) <= MOST_MEMBERS
        return not (self.is_opaque or isinstance(self.holder, (torch.Tensor, *ARRAYS)))

    @property
    def is_opaque(self) -> bool:
        """Whether its contents serve only to put it back."""
        return isinstance(self.holder, (MEMOIZED, *generators.KINDS))

    def slot(self, key: Any) -> Slot:
        return self.identity, key

    def read(self) -> Contents:
        holder = self.holder
        if self.keys is not None:
            return {key: holder[key] for key in self.keys if key in holder}
        if isinstance(holder, dict):
            return holder.copy() if type(holder) is dict else dict(dict.items(holder))
        if isinstance(holder, set):
            return {each: each for each in tuple(holder)}
        if isinstance(holder, COLLECTIONS):
            return dict(enumerate(holder))
        if isinstance(holder, type | torch.Tensor):
            return dict(vars(holder))
        if isinstance(holder, types.CellType):
            return dict(zip([self.name], gc.get_referents(holder), strict=False))
        if isinstance(holder, contextvars.ContextVar):
            return _read_variable(holder)
        if isinstance(holder, MEMOIZED):
            return dict(enumerate(members(gc.get_referents(holder))))
        if isinstance(holder, generators.KINDS):
            return {"state": generators.state_of(holder)}
        if isinstance(holder, ARRAYS):
            return {self.name: holder.tobytes()}
        return dict(holder.items()) if isinstance(holder, _MAPPINGS) else read_slots(holder)

    def write(self, contents: Contents) -> None:
        if isinstance(self.holder, generators.KINDS):
            generators.set_state(self.holder, contents["state"])
        elif changes := differences(self.read(), contents):
            self.update(changes)

    def update(self, changes: Contents) -> None:
        """Takes out the entries that are `ABSENT`. A memoized function can only be emptied."""
        holder = self.holder
        if isinstance(holder, MEMOIZED):
            holder.cache_clear()
        elif isinstance(holder, COLLECTIONS):
            kept = [each for each in (self.read() | changes).values() if each is not ABSENT]
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(kept)
        else:
            for key, value in changes.items():
                if value is not ABSENT:
                    self._set(key, value)
                elif key in self.read():
                    self._delete(key)

    def _set(self, key: Any, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, _MAPPINGS):
            holder[key] = value
        elif isinstance(holder, types.CellType):
            holder.cell_contents = value
        elif isinstance(holder, contextvars.ContextVar):
            holder.set(value)
        elif isinstance(holder, ARRAYS):
            holder[...] = sys.modules["numpy"].ndarray(holder.shape, holder.dtype, value)
        elif isinstance(holder, type):
            setattr(holder, key, value)
        else:
            object.__setattr__(holder, key, value)

    def _delete(self, key: Any) -> None:
        holder = self.holder
        if isinstance(holder, _MAPPINGS):
            del holder[key]
        elif isinstance(holder, types.CellType):
            del holder.cell_contents
        elif isinstance(holder, contextvars.ContextVar):
            holder.set(None)  # Only the token of its first `set` could unset it.
        elif isinstance(holder, type):
            delattr(holder, key)
        else:
            object.__delattr__(holder, key)


def copy_iterator(iterator: Any) -> Any:
    if type(iterator) is not itertools.count:
        return copy.copy(iterator)
    try:  # Python 3.14 no longer copies one.
        return itertools.count(*ast.literal_eval(repr(iterator)[len("count(") : -1] + ","))
    except (ValueError, SyntaxError):
        return iterator


def _read_variable(variable: contextvars.ContextVar[Any]) -> Contents:
    try:
        return {variable.name: variable.get()}
    except LookupError:
        return {}
