"""Lets `int(count)` and `len(chosen)` stay symbolic where the number depends on the data.

Python wants a real number from both. So while layers run, a file that was seen to need it has the
two names bound to versions that do as `count.item()` and `chosen.shape[0]`.
"""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ppc._state.assignments import source_of
from ppc._state.objects import in_library

_SPACES: dict[tuple[int, str], dict[str, Any]] = {}  # the globals of those files, by id and name


def _is_from_data(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and value.node.hint is None


def _len(value: Any) -> Any:
    is_selection = isinstance(value, FakeTensor) and value.dim() and _is_from_data(value.shape[0])
    return value.shape[0] if is_selection else len(value)


class _AsInt(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1:
            value = arguments[0]
            if isinstance(value, FakeTensor) and value.dtype != torch.bool:
                value = (value.long() if value.is_floating_point() else value).item()
            return value if _is_from_data(value) else int(value, **keywords)
        return int(*arguments, **keywords)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int) or _is_from_data(value)


_VERSIONS = {"len": _len, "int": _AsInt("int", (), {"__module__": __name__})}


@contextmanager
def keeping_symbols() -> Iterator[None]:
    added = [(space, name) for (_, name), space in _SPACES.items() if name not in space]
    for space, name in added:
        space[name] = _VERSIONS[name]
    try:
        yield
    finally:
        for space, name in added:
            del space[name]


def names_bound() -> int:
    """When it grows, another run of the layer gets further."""
    return len(_SPACES)


def may_be_converting() -> bool:
    """Whether the user's code that now wants a real number may be calling Python's own `int` or
    `len`. If so, later runs give it the other versions."""
    frame: FrameType | None = inspect.currentframe()
    while frame and in_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    if frame is None:
        return False
    space, code = frame.f_globals, frame.f_code
    text = source_of(code.co_filename, inspect.getframeinfo(frame, 0).positions)
    names = _VERSIONS.keys() & set(re.findall(r"\w+", text) or code.co_names)
    if names <= space.keys():
        return False
    for name in names - (set() if _only_calls_int(code.co_filename) else {"int"}):
        _SPACES[id(space), name] = space
    return True


@functools.cache
def _only_calls_int(file: str) -> bool:
    """Code such as `type(x) is int` would notice the other version."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    functions = (ast.FunctionDef, ast.Lambda)
    bodies = [x.body for x in ast.walk(tree) if isinstance(x, functions)]
    nodes = [x for body in bodies for part in _listed(body) for x in ast.walk(part)]
    harmless: list[Any] = []
    for node in nodes:
        harmless += ast.walk(getattr(node, "annotation", None) or ast.Pass())
        harmless += ast.walk(getattr(node, "returns", None) or ast.Pass())
        if isinstance(node, ast.Call):
            name, arguments = getattr(node.func, "id", ""), node.args
            harmless += [node.func, *(arguments[:1] if name == "map" else ())]
            if name == "isinstance" and arguments:
                harmless += ast.walk(arguments[-1])
    uses = {x for x in nodes if isinstance(x, ast.Name) and x.id == "int"}
    return uses <= set(harmless)


def _listed(body: Any) -> list[ast.AST]:
    return body if isinstance(body, list) else [body]
