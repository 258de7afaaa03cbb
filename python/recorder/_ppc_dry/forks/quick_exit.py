"""Spares a child the teardown of what it shares with the server, which would copy every page.

Python still joins the threads, runs the atexit handlers, frees the script's own objects and
chooses the exit status.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import io
import os
import signal
import sys
import time
import weakref
from typing import Any

from _ppc_dry import hub

_NEEDED_TO_THE_END = ("__main__", "sys", "builtins")
_LONGEST_TURN_S = 5  # A destructor may wait for another rank.
_shared_modules: list[str] = []
_shared_files: list[Any] = []


def _open_files() -> list[Any]:
    """Without those that gc.freeze has hidden."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    return [each for each in gc.get_objects() if type(each) in kinds]


def _wait_for_a_turn() -> None:
    """What is left of the teardown still copies some 50 MB, so only one rank a core does it."""
    slot = os.getpid() % len(os.sched_getaffinity(0))
    lock = os.open(os.path.join(hub.folder(), f"exit-{slot}"), os.O_RDWR | os.O_CREAT)

    def give_up_if_stuck(*_: object) -> None:
        if time.time() - os.fstat(lock).st_mtime > _LONGEST_TURN_S:
            raise TimeoutError

    signal.signal(signal.SIGALRM, give_up_if_stuck)
    with contextlib.suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, _LONGEST_TURN_S, _LONGEST_TURN_S)
        fcntl.flock(lock, fcntl.LOCK_EX)  # until the process is gone
    signal.setitimer(signal.ITIMER_REAL, 0)
    os.utime(lock)


def _at_exit() -> None:
    _wait_for_a_turn()
    for file in (*_shared_files, *_open_files()):  # A shared module may hold one for ever.
        with contextlib.suppress(OSError, ValueError):
            file.flush()
    # Python empties only the modules that it finds in sys.modules.
    kept = [sys.modules.pop(name, None) for name in _shared_modules]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # C runs these last first: it flushes, and leaves before the libraries' destructors.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def install() -> None:
    atexit.register(_at_exit)  # before the imports, so that it runs after their handlers


def before_forks() -> None:
    _shared_modules.extend(name for name in sys.modules if name not in _NEEDED_TO_THE_END)
    _shared_files.extend(_open_files())
    # The first rank to end would remove, say, a temporary folder that all of them use.
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False
