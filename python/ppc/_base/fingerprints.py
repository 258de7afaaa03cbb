"""Tells which layers behave alike, so that they are traced once."""

import functools
import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ppc._base.layers import Layer, Piece, Shell

IDENTITY = "<identity>"  # as the name of an attribute: which object it is

_MACHINERY = frozenset(vars(nn.Module()))
_HOOKS = frozenset(name for name in _MACHINERY if "hooks" in name)
_PLAIN = (type(None), bool, int, float, str)
_MOST_PARTS = 5_000  # of a helper; a larger one is alike only to itself


class _Record:
    """Has the size of any object that keeps all of its state in attributes."""


class _TooFarError(Exception):
    """A helper leads out of the layer, or is large."""


def fingerprint(layer: Layer, counts: Callable[[Any, str], bool] | None = None) -> Any:
    """Equal for two layers that differ only in their tensors' values, and so behave alike.

    `counts(owner, name)` may leave out an attribute that the layer's code does not read.
    """
    describer = _Describer(layer, counts or (lambda owner, name: name != IDENTITY))
    return describer.of(layer.module), id(layer.loss_fn)


def _is_record(value: Any) -> bool:
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    plain = kind.__basicsize__ == _Record.__basicsize__ and kind.__dictoffset__ != 0
    # Without attributes it is a marker, and so is an enumeration's member.
    return plain and bool(vars(value)) and "_name_" not in vars(value)


class _Describer:
    def __init__(self, layer: Layer, counts: Callable[[Any, str], bool]) -> None:
        self._counts = counts
        self._own = set(map(id, (*layer.modules(), *layer.parameters(), *layer.buffers())))
        self._seen: dict[int, int] = {}
        self._parts_left: int | None = None  # while it is within a helper

    def of(self, value: Any) -> Any:
        kind = type(value)
        if self._parts_left is not None:
            self._parts_left -= 1
            foreign = issubclass(kind, nn.Module | torch.Tensor) and id(value) not in self._own
            if foreign or self._parts_left < 0:
                raise _TooFarError
        if issubclass(kind, _PLAIN):
            return kind, value
        if issubclass(kind, tuple | list):
            return kind, *map(self.of, value)
        if issubclass(kind, dict):
            return kind, *((self.of(key), self.of(each)) for key, each in value.items())
        if issubclass(kind, set):
            return frozenset(map(self.of, value))
        if id(value) in self._seen:
            return "again", self._seen[id(value)]
        if not issubclass(kind, torch.Tensor | nn.Module):
            return self._helper(value)
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, torch.Tensor):
            return kind, value.shape, value.stride(), value.dtype, value.requires_grad
        if isinstance(value, Piece):
            return kind, value.likeness, value.training, self.of(list(value.members.values()))
        return (Shell, id(value.owner)) if isinstance(value, Shell) else self._attributes(value)

    def _attributes(self, owner: Any) -> Any:
        state = []
        for name, value in tuple(vars(owner).items()):
            if name in _HOOKS:
                state += [(name, self._hooks(owner, value))] if value else []
            elif name in _MACHINERY or self._counts(owner, name) or _holds_tensor(value):
                state.append((name, self.of(value)))
        return type(owner), self._counts(owner, IDENTITY) and id(owner), *state

    def _hooks(self, module: Any, table: dict[int, Any]) -> Any:
        """By their order, since each has a key of its own in the whole process."""
        keys = sorted({key for name in _HOOKS for key in vars(module).get(name, ())})
        return tuple((keys.index(key), self.of(each)) for key, each in table.items())

    def _helper(self, value: Any) -> Any:
        if self._parts_left is not None:
            return self._inside(value)
        known, self._parts_left = len(self._seen), _MOST_PARTS
        try:
            return self._inside(value)
        except (_TooFarError, RecursionError):
            while len(self._seen) > known:
                self._seen.popitem()
            return "object", id(value)
        finally:
            self._parts_left = None

    def _inside(self, value: Any) -> Any:
        parts = _parts_of_code(value)
        if parts is None and not _is_record(value):
            return "object", id(value)
        self._seen[id(value)] = len(self._seen)
        return self._attributes(value) if parts is None else (type(value), *map(self.of, parts))


def _parts_of_code(value: Any) -> Iterable[Any] | None:
    kind = type(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is functools.partial:
        return value.func, value.args, value.keywords, vars(value)
    if kind is types.CellType:
        return gc.get_referents(value)  # It may be empty.
    if kind is not types.FunctionType:
        return None
    compiled = value.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    if compiled and "_torchdynamo_orig_callable" in vars(value):  # Capture runs only that.
        return (value._torchdynamo_orig_callable,)
    defaults = value.__defaults__, value.__kwdefaults__
    return value.__code__, id(value.__globals__), defaults, value.__closure__, vars(value)


def _holds_tensor(value: Any) -> bool:
    """Its bytes count, even if nothing reads it. Large and deep values are taken to hold one."""
    open_values = [value]
    seen: set[int] = set()
    while open_values and len(seen) + len(open_values) <= _MOST_PARTS:
        each = open_values.pop()
        kind = type(each)
        if issubclass(kind, _PLAIN) or id(each) in seen:
            continue
        seen.add(id(each))
        if issubclass(kind, torch.Tensor | nn.Module):
            return True
        if issubclass(kind, dict | tuple | list | set):
            open_values += each.values() if issubclass(kind, dict) else each
        elif _is_record(each):
            open_values += vars(each).values()
    return bool(open_values)
