"""Notices when an import is about to depend on which task runs it."""

import os
import platform
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Self

_ARGUMENTS = "=arguments"  # is treated as one more variable
# Known to differ. Any other that does is learnt from a client, at the price of one more server.
_OF_A_TASK = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "CROSS_RANK", "NODE_RANK"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURMD_NODENAME"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "TORCHELASTIC_ERROR_FILE"),
    *("PPC_DRY_TASK", "PPC_DRY_NODE", "PPC_DRY_TASK_PID"),
)
_LIST_METHODS = (
    *("__iter__", "__reversed__", "__contains__", "__len__", "__repr__", "__eq__", "__ne__"),
    *("__add__", "__iadd__", "__setitem__", "__delitem__", "__reduce_ex__"),
    *("append", "clear", "copy", "count", "extend", "index", "insert", "pop", "remove"),
)
_ENVIRON_MODULES = ("os", "collections.abc", "_collections_abc")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Task(NamedTuple):
    arguments: list[str]
    command: list[str]
    environment: dict[str, str]

    def value_of(self, name: str) -> object:
        return self.arguments[1:] if name == _ARGUMENTS else self.environment.get(name)


def _is_the_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return "-packages/" not in file and not file.startswith((_STANDARD_LIBRARY, "<frozen"))


def _wants_the_host(frame: FrameType) -> bool:
    """Libraries mostly call uname for the system's name or version."""
    if frame.f_globals.get("__name__") == "platform":
        return frame.f_code.co_name == "node"
    return _is_the_users(frame) or not {"node", "nodename"}.isdisjoint(frame.f_code.co_names)


def _watched_list(items: list[str], read: Callable[[], None]) -> list[str]:
    def watched(name: str) -> Any:
        def method(self: list[str], *args: Any) -> Any:
            if name != "__getitem__" or args != (0,):  # The program's name is the same for all.
                read()
            return getattr(list, name)(self, *args)

        return method

    methods = {name: watched(name) for name in ("__getitem__", *_LIST_METHODS)}
    methods["__radd__"] = lambda self, other: other + self.copy()
    made: list[str] = type("list", (list,), methods)(items)
    return made


class Watch:
    """Calls `fork_tasks` once: at the first such moment, or else at the end of its block."""

    def __init__(self, varying: list[str], fork_tasks: Callable[[], None]) -> None:
        self._first = Task(list(sys.argv), sys.orig_argv, dict(os.environ))
        self._varying = {*varying, *(name for name in _OF_A_TASK if name in os.environ)}
        if any(each.startswith(("--local_rank", "--local-rank")) for each in sys.argv):
            self._varying.add(_ARGUMENTS)
        self._fork_tasks = fork_tasks
        self._is_watching = True
        self._read: dict[str, None] = {}  # in order
        self._written: set[str] = set()
        self._scanned: list[str] = []  # the names that a scan has yet to look up, last first
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._arguments = _watched_list(sys.argv, lambda: self._note_read(_ARGUMENTS))

    def __enter__(self) -> Self:
        environment = type(os.environ)
        self._before(environment, "__iter__", self._note_scan)
        self._before(environment, "__getitem__", self._note_lookup)
        for method in ("__setitem__", "__delitem__"):
            self._before(
                environment, method, lambda _, key, *v: self._written.add(os.fsdecode(key))
            )
        self._fork_before(threading.Thread, "start")
        self._fork_before(os, "fork")
        self._fork_before(os, "getpid", _is_the_users)
        self._fork_before(os, "uname", _wants_the_host)
        self._fork_before(platform, "uname", _wants_the_host)
        sys.argv = self._arguments
        return self

    def __exit__(self, *_: object) -> None:
        self._fork()
        if sys.argv is self._arguments:
            sys.argv = list(self._arguments)

    def _before(self, owner: Any, name: str, notice: Callable[..., object]) -> None:
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_watching:
                notice(*args)
            return original(*args, **kwargs)

        setattr(owner, name, watched)
        self._replaced.append((owner, name, original, watched))

    def _fork_before(
        self, owner: Any, name: str, matters: Callable[[FrameType], bool] = lambda caller: True
    ) -> None:
        def notice(*_: Any) -> None:
            if matters(sys._getframe(2)):
                self._fork()

        self._before(owner, name, notice)

    def _note_scan(self, environment: Any) -> None:
        """Libraries go through all variables to pick out their own, or to start a program."""
        caller = sys._getframe(2)
        while caller.f_back and caller.f_globals.get("__name__") in _ENVIRON_MODULES:
            caller = caller.f_back
        if not _is_the_users(caller):
            self._scanned = [os.fsdecode(name) for name in reversed(environment._data)]

    def _note_lookup(self, _: Any, key: str | bytes) -> None:
        name = os.fsdecode(key)
        if self._scanned[-1:] == [name]:
            self._scanned.pop()
        else:
            self._note_read(name)

    def _note_read(self, name: str) -> None:
        if not self._is_watching or name in self._written:
            return
        if name in self._varying:
            self._fork()
        else:
            self._read[name] = None

    def _fork(self) -> None:
        if self._is_watching:
            self._is_watching = False
            for owner, name, original, watched in self._replaced:
                if getattr(owner, name) is watched:
                    setattr(owner, name, original)
            self._fork_tasks()

    def name_the_program(self, name: str) -> None:
        list.__setitem__(self._arguments, 0, name)

    def first_difference(self, task: Task) -> str:
        """Of the variables that the imports have read, or "" if the task has them all alike."""
        differing = (
            name for name in self._read if task.value_of(name) != self._first.value_of(name)
        )
        return next(differing, "")

    def become(self, task: Task) -> None:
        """Takes on the task's variables and arguments, with the changes that the imports made."""
        for name in (self._first.environment.keys() | task.environment.keys()) - self._written:
            if name not in task.environment:
                del os.environ[name]
            elif task.environment[name] != self._first.environment.get(name):
                os.environ[name] = task.environment[name]
        if _ARGUMENTS not in self._read:
            self._arguments[1:] = task.arguments[1:]
        sys.orig_argv = task.command
        vars(platform)["_uname_cache"] = None
