"""Sees the assignments that the user's code makes on this thread, even those that change nothing.

A comparison of before and after cannot tell a layer's work from that of another thread or of an
import, and misses a flag that is set to the value which an earlier run left in it. Python has no
event for an assignment, so this traces the instructions that store.
"""

import ast
import dis
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType, CodeType, FrameType
from typing import Any

from torch import nn

from ppc._state.containers import ANY_KEY, ARRAYS, Container
from ppc._state.objects import COLLECTIONS, in_library

_STORES = {
    f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("ATTR", "SUBSCR", "GLOBAL")
} | {"STORE_DEREF"}
_METHODS = "add|append|appendleft|clear|discard|extend|insert|pop|popleft|remove|set|setdefault"
_CHANGING_CALL = re.compile(rf"setattr\(|[^(]*\.({_METHODS}|update)\(")


class Assignments:
    def __init__(self) -> None:
        self._keys: dict[int, set[Any]] = {}  # by the id of their holder
        self._alive: list[Any] = []
        self._cells: set[str] = set()
        self._unplaced: set[Any] = set()  # as in `get_state().flag = True`
        self._libraries: set[str | None] = set()  # the names of their modules
        self._importing = 0

    def keys_in(self, container: Container, holder: Any = None) -> set[Any]:
        """It errs on the side of too many. `holder` is what stood in for the container's."""
        keys = set(self._keys.get(id(container.holder if holder is None else holder), ()))
        if isinstance(container.holder, CellType) and container.name in self._cells:
            keys.add(container.name)
        if self._unplaced and not container.is_opaque:
            keys |= self._unplaced & container.read().keys()
        return keys

    def may_be_in(self, container: Container) -> bool:
        """For a dict, a quick test of whether `keys_in` finds any."""
        holder = container.holder
        return container.identity in self._keys or not holder.keys().isdisjoint(self._unplaced)

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous, frame = sys.gettrace(), sys._getframe()
        frame.f_trace_opcodes = True  # Python 3.12 sends none unless one frame asked beforehand.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module = frame.f_globals.get("__name__")
        if module in self._libraries or self._importing:
            return None
        if in_library(module):
            self._libraries.add(module)
            return None
        if frame.f_code.co_name == "<module>":
            self._importing += 1
            return self._in_import
        if not _stores_of(frame.f_code):
            return None
        frame.f_trace = self._on_step  # Python 3.13 wants it before the next line.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_step

    def _in_import(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._importing -= event == "return"
        return self._in_import

    def _on_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode" and (store := _stores_of(frame.f_code).get(frame.f_lasti)):
            try:
                self._note(frame, *store)
            except Exception:  # The statement is about to fail in the same way, or it is too odd.
                return self._on_step
        return self._on_step

    def _note(self, frame: FrameType, operation: str, name: Any, node: ast.expr | None) -> None:
        if operation.endswith("GLOBAL"):
            self._add(frame.f_globals, name)
        elif operation.endswith("DEREF"):
            self._cells.add(name)
        elif isinstance(node, ast.Attribute):
            self._add_attribute(_value_of(node.value, frame), name)
        elif isinstance(node, ast.Subscript):
            self._add(_value_of(node.value, frame), _value_of(node.slice, frame))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            self._add_call(_value_of(node.func.value, frame), node.func.attr, node)
        elif isinstance(node, ast.Call):
            self._add_attribute(*(_value_of(each, frame) for each in node.args[:2]))
        else:  # There is no source to read.
            strings = (each for each in frame.f_code.co_consts if isinstance(each, str))
            self._unplaced.update([name] if name else strings)

    def _add(self, holder: Any, key: Any) -> None:
        if holder is _UNKNOWN:
            self._unplaced.add(key)
            return
        self._alive.append(holder)
        keys = self._keys.setdefault(id(holder), set())
        exact = isinstance(key, str | int) and not isinstance(holder, (*COLLECTIONS, *ARRAYS))
        keys.add(key if exact else ANY_KEY)
        if type(key) is int and isinstance(holder, list):
            keys.add(key % len(holder))

    def _add_attribute(self, owner: Any, name: Any) -> None:
        self._add(owner, name)
        if hasattr(owner, "__dict__"):
            self._add(vars(owner), name)
        if isinstance(owner, nn.Module):
            self._add(owner._buffers, name)

    def _add_call(self, holder: Any, method: str, call: ast.Call) -> None:
        self._add(holder, ANY_KEY)
        if method == "set":
            self._add(holder, holder.name)
        elif method == "update":
            given = [key for each in call.args if isinstance(each, ast.Dict) for key in each.keys]
            keys = [each.value for each in given if isinstance(each, ast.Constant)]
            for key in (*keys, *(each.arg for each in call.keywords)):
                self._add(holder, key)


_UNKNOWN: Any = object()


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """Evaluates it once more, unless that could have an effect."""
    code = _compiled(node)
    return _UNKNOWN if code is None else eval(code, frame.f_globals, frame.f_locals)


@functools.lru_cache(4096)
def _compiled(node: ast.expr) -> CodeType | None:
    for each in ast.walk(node):
        pure = isinstance(each, ast.Call) and getattr(each.func, "id", "") in ("type", "globals")
        if not pure and isinstance(each, ast.Call | ast.NamedExpr | ast.Slice | ast.Yield):
            return None
    return compile(ast.Expression(node), "<assignment>", "eval")


def _stores_of(code: CodeType) -> dict[int, tuple[str, Any, ast.expr | None]]:
    return _find_stores(code, code.co_filename)  # Code objects of two files may be equal.


@functools.lru_cache(4096)
def _find_stores(code: CodeType, file: str) -> dict[int, tuple[str, Any, ast.expr | None]]:
    """By offset: the operation, the name in it, and its target or call as the source has it."""
    found = {}
    start = None  # An instruction with a long argument is reported at its prefix.
    for each in dis.get_instructions(code):
        start = each.offset if start is None else start
        if each.opname == "EXTENDED_ARG":
            continue
        if each.opname in _STORES or each.opname in ("CALL", "CALL_KW"):
            text = source_of(file, each.positions)
            local = each.opname == "STORE_DEREF" and each.argval not in code.co_freevars
            if not local and (each.opname in _STORES or _CHANGING_CALL.match(text)):
                found[start] = found[each.offset] = each.opname, each.argval, _parsed(text)
        start = None
    return found


def source_of(file: str, at: Any) -> str:
    """The text at an instruction's positions, or none."""
    if at is None or None in at:
        return ""
    lines = [each.encode() for each in linecache.getlines(file)[at.lineno - 1 : at.end_lineno]]
    if lines:
        lines[-1] = lines[-1][: at.end_col_offset]
        lines[0] = lines[0][at.col_offset :]
    return b"".join(lines).decode(errors="replace")


def _parsed(text: str) -> ast.expr | None:
    try:
        return ast.parse(f"({text})", mode="eval").body
    except SyntaxError:
        return None
