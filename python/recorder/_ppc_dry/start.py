"""What each Python process of a dry run does before its program starts."""

import importlib
import io
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from _ppc_dry.imports import after_import
from _ppc_dry.launch import host_names

# A launcher sets this to "", and the first Python under it to its pid, which survives an exec.
_TASK_PID = "PPC_DRY_TASK_PID"
# Once the first module is loaded, the function of ours is imported and called with it.
_HOOKS = (
    ("torch.distributed.launcher.api", "launch.torchrun", "install"),
    ("deepspeed.launcher.runner", "launch.deepspeed_runner", "install"),
)

task_pid: int | None = None  # None unless this very process is a launcher's task
began = time.monotonic()


def _later(module: str, function: str) -> Callable[[Any], object]:
    return lambda loaded: getattr(importlib.import_module(f"_ppc_dry.{module}"), function)(loaded)


def _forget_the_task() -> None:
    global task_pid
    task_pid = None


def _claim_the_task() -> None:
    global task_pid, began
    task_pid, began = os.getpid(), time.monotonic()
    os.environ[_TASK_PID] = str(task_pid)


def _write_whole_lines() -> None:
    """The ranks share their streams, and unbuffered Python writes a line in several pieces."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # None if the stream is closed
            stream.reconfigure(line_buffering=True, write_through=False)


def main(customize: Callable[[], None]) -> None:
    """`customize` is the installation's own start-up, which must precede the script's imports."""
    _write_whole_lines()
    for watched, module, function in _HOOKS:
        after_import(watched, _later(module, function))
    after_import("torch", lambda _: importlib.import_module("_ppc_dry.runtime").install())
    host_names.install()
    os.register_at_fork(after_in_child=_forget_the_task)
    try:
        customize()
    finally:
        if os.environ.get(_TASK_PID) in ("", str(os.getpid())):
            from _ppc_dry.forks import client

            client.hand_over(_claim_the_task)
