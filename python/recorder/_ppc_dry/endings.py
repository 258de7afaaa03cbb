"""Tells the hub how a process ended, and whether the dry run itself may be to blame."""

import atexit
import multiprocessing.process
import os
import re
import sys
import traceback
from typing import Any

from _ppc_log import describe, telling_frames
from _ppc_patches import wrap

from _ppc_dry import hub
from _ppc_dry.hollow import memory, reads

_NEEDS_A_GPU = re.compile(
    r"nvcc|libcu|nvidia driver|nvml|cuda_home|cuda driver|active drivers|cudaError|is_cuda"
    r"|must be (a|on) cuda|(compiled|linked) with (support for )?cuda|aten_cuda|'cuda' backend"
    r"|_cuda_\w+'",
    re.IGNORECASE,
)
_NEEDS_A_NETWORK = re.compile(
    r"\boffline\b|HF_HUB_OFFLINE|OfflineMode|network is unreachable|name resolution"
    r"|service not known|couldn't (connect|reach)",
    re.IGNORECASE,
)


def _doubt(error: BaseException, stack: list[Any]) -> tuple[str, str]:
    text = re.sub(r"\S*/", "", describe(error) + " " + str(error))  # A folder may have any name.
    if _NEEDS_A_GPU.search(text):
        return (
            "this code needs a real GPU, so it can be neither skipped nor run",
            "turn it off for this run, or call it from a torch.library.custom_op that has a fake "
            "kernel",
        )
    if _NEEDS_A_NETWORK.search(text):
        return "a dry run reaches no other host", "download what the job needs before the run"
    if stack and reads.led_to(stack[0][0].f_code, stack[0][1]):
        return (
            "a stand-in value was read just before, and a real one may pass",
            "turn this check off for the dry run, or end the run before it with --steps",
        )
    return "", ""


def _report(error: BaseException) -> None:
    stack = list(traceback.walk_tb(error.__traceback__))[::-1]
    doubt, remedy = _doubt(error, stack)
    rank = os.environ.get("RANK", "")
    hub.tell(
        "raised",
        error=describe(error),
        frames=telling_frames(stack),
        rank=int(rank) if rank.isdecimal() else None,
        doubt=doubt,
        help=remedy,
    )


def _excepthook(hook: Any, kind: Any, error: BaseException, trace: Any) -> None:
    _report(error)
    hook(kind, error, trace)


def _run_process(run: Any, process: Any) -> None:
    try:
        run(process)
    except Exception as error:
        _report(error)
        raise
    finally:
        memory.report()


def _exit_at_once(leave: Any, status: int) -> None:
    memory.report()
    leave(status)


def install() -> None:
    hub.before_stop.append(memory.report)
    atexit.register(memory.report)
    wrap(sys, "excepthook", _excepthook)
    wrap(os, "_exit", _exit_at_once)
    wrap(multiprocessing.process.BaseProcess, "run", _run_process)
