"""Finds and replaces the leaves of what modules take and return, whatever its classes."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch

Path: TypeAlias = tuple[Any, ...]
_PLAIN = {type(None), bool, int, float, str, type}  # a shortcut, since each step asks often


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if type(value) in _PLAIN or isinstance(value, torch.Tensor):
        return None
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    if is_record and not isinstance(value, type) and hasattr(value, "__dict__"):
        return dict(vars(value)).items()
    return None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (members := _members(value)) is None:
        yield path, value
    else:
        for key, member in members:
            yield from leaves(member, (*path, key))


def leaf_at(value: Any, path: Path) -> Any:
    """None if there is none."""
    for key in path:
        value = dict(_members(value) or ()).get(key)
    return value


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy with other leaves."""
    if (members := _members(value)) is None:
        return change(path, value)
    changed = {key: mapped(member, change, (*path, key)) for key, member in members}
    if isinstance(value, tuple):
        return _tuple_like(value, changed.values())
    result = copy.copy(value)
    for key, member in changed.items():
        if isinstance(value, list | dict):
            result[key] = member
        else:
            vars(result)[key] = member
    return result


def substituted(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Lists and dicts are changed in place, since the callee may add to its caller's."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, slice):
        return slice(*substituted((value.start, value.stop, value.step), change))
    if isinstance(value, tuple):
        members = [substituted(each, change) for each in value]
        is_same = all(new is old for new, old in zip(members, value, strict=True))
        return value if is_same else _tuple_like(value, members)
    if isinstance(value, list | dict):
        for key, member in list(_members(value) or ()):
            if (new := substituted(member, change)) is not member:
                value[key] = new
    return value


def _tuple_like(value: tuple[Any, ...], members: Iterable[Any]) -> Any:
    kind: Any = type(value)
    return kind(*members) if hasattr(kind, "_fields") else kind(members)


def operands_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among the arguments of one of PyTorch's functions."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += operands_in(value)
        elif isinstance(value, slice):
            found += operands_in((value.start, value.stop, value.step))
    return found
