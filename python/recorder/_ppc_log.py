"""One rank's log: a JSON object on each line. docs/record.md describes the format."""

import contextlib
import faulthandler
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

_RECORDER = os.path.dirname(os.path.abspath(__file__))
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# Modules and packages that only pass a call on, and so say nothing about who made it.
_PLUMBING = (
    "contextlib.",
    "torch.distributed.distributed_c10d.",
    "torch.distributed.c10d_logger.",
    "torch._ops.",
    "torch._dynamo.",
    "torch.nn.modules.module.",
    "torch.utils._contextlib.",
    "deepspeed.comm.",
    "deepspeed.utils.nvtx.",
)
# What runs under this answers other ranks' collectives from its own lines, so its frame is kept.
_JOIN = "torch.distributed.algorithms.join"
_LIBRARY_FRAMES = 2
_USER_PATHS = 3  # Frames further out give only the name of their file, to keep logs short.


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_library(file: str) -> bool:
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return installed or file.startswith(_STANDARD_LIBRARY + os.sep)


def telling_frames(stack: Iterable[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    """The innermost few frames of libraries, then all of the user's own code."""
    library: list[dict[str, Any]] = []
    user: list[dict[str, Any]] = []
    join: list[dict[str, Any]] = []
    for each, line in stack:
        file, module = each.f_code.co_filename, module_of(each)
        if file.startswith((_RECORDER, "<frozen")) or f"{module}.".startswith(_PLUMBING):
            continue
        frame = {"file": file, "line": line or 0, "function": each.f_code.co_name}
        if module == _JOIN:
            join.append({**frame, "library": True})
        elif not _is_library(file):
            if len(user) < _USER_PATHS:
                user.append(frame)
            elif (brief := {**frame, "file": os.path.basename(file)}) not in user:  # a recursion
                user.append(brief)
        elif not user:
            library.append({**frame, "library": True})
    return library[:_LIBRARY_FRAMES] + join[:1] + user


def _set_aside_earlier_trace(folder: str) -> None:
    """`ppc record` only lists the earlier trace's files. The first rank with a log moves them."""
    listed, taken, aside = (
        os.path.join(folder, ".recorder", name) for name in ("to-replace", "replacing", "earlier")
    )
    try:
        os.rename(listed, taken)
    except FileNotFoundError:
        deadline = time.monotonic() + 60
        while os.path.exists(taken) and time.monotonic() < deadline:
            time.sleep(0.01)
        return
    import shutil

    try:
        with open(taken) as names:
            files = names.read().split()
        shutil.rmtree(aside, ignore_errors=True)
        os.mkdir(aside)
        for name in files:
            with contextlib.suppress(FileNotFoundError):
                os.rename(os.path.join(folder, name), os.path.join(aside, name))
    finally:
        os.unlink(taken)


def _create(folder: str, rank: int, world: int) -> tuple[int, str]:
    """A rank that starts again, or joins a second job, gets the next file."""
    for run in itertools.count(1):
        stem = os.path.join(folder, f"rank-{rank}-of-{world}" + (f".run-{run}" if run > 1 else ""))
        with contextlib.suppress(FileExistsError):
            return os.open(stem + ".jsonl", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), stem
    raise AssertionError


class Log:
    """Each line goes straight to the kernel, so that a crash or a kill loses none."""

    def __init__(self, folder: str, rank: int, world: int, torch_version: str) -> None:
        self.lock = threading.RLock()
        _set_aside_earlier_trace(folder)
        self._file, stem = _create(folder, rank, world)
        self._pid = os.getpid()
        self._open = True
        self._sites: dict[tuple[tuple[CodeType, int], ...], int] = {}
        self._stacks: dict[tuple[tuple[int, int], ...], tuple[int, list[CodeType]]] = {}
        self.write("start", format="ppc-trace", version=1, torch=torch_version)
        # Says where a rank was when it was told to stop, even if it was blocked outside Python.
        self._stack_file = os.open(stem + ".stack", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        faulthandler.register(signal.SIGTERM, self._stack_file, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
        self._stack_path = stem + ".stack"

    def write(self, event: str, **fields: Any) -> None:
        if not self._open or os.getpid() != self._pid:  # A forked data loader is not the rank.
            return
        line = json.dumps({"event": event, **fields, "us": time.time_ns() // 1000})
        data = line.encode() + b"\n"
        with self.lock:
            try:
                while data:
                    data = data[os.write(self._file, data) :]
            except OSError as error:
                self._open = False
                print(f"ppc record: the log stops here: {error}", file=sys.stderr)

    def site(self, stack: list[tuple[FrameType, int]]) -> int:
        """The number of a call stack, which is written out when it is first met."""
        key = tuple([(frame.f_code, line) for frame, line in stack])
        with self.lock:
            if key not in self._sites:
                self._sites[key] = len(self._sites)
                self.write("site", id=self._sites[key], frames=telling_frames(stack))
            return self._sites[key]

    def here(self) -> int:
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        # Finding lines and hashing code are slow, so a stack that was met before needs neither.
        key = tuple([(id(each.f_code), each.f_lasti) for each in frames])
        if key not in self._stacks:
            site = self.site([(each, each.f_lineno) for each in frames])
            self._stacks[key] = site, [each.f_code for each in frames]  # They keep their ids.
        return self._stacks[key][0]

    def end(self, error: BaseException | None = None, site: int | None = None) -> None:
        """`site` is for an error that has no traceback."""
        if not self._open or os.getpid() != self._pid:
            return
        if error is None:
            self.write("end")
        elif site is not None:
            self.write("end", error=describe(error), site=site)
        else:
            import traceback  # not before the script has its say on sys.path

            stack = list(traceback.walk_tb(error.__traceback__))
            self.write("end", error=describe(error), site=self.site(stack[::-1]))
        self._open = False
        with contextlib.suppress(OSError):
            if os.path.getsize(self._stack_path) == 0:
                os.unlink(self._stack_path)


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    text = type(error).__name__ + (": " + first_line if first_line else "")
    return text.encode(errors="replace").decode()
