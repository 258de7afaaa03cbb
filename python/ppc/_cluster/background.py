"""A save that goes on beside training. There is at most one, and its failure is never lost."""

import atexit
import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable

_latest: list["Saving"] = []
os.register_at_fork(after_in_child=_latest.clear)  # The thread stays with the parent.


class Saving:
    """A checkpoint that is being written."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._has_ended = threading.Event()
        # No daemon, so that the interpreter waits for it.
        threading.Thread(target=self._run, args=(write,), name="ppc-save", daemon=False).start()
        _latest.append(self)

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self._error = error
        finally:
            self._has_ended.set()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._has_ended.is_set()

    def wait(self) -> None:
        """Returns once all ranks have written the checkpoint, or raises why they have not."""
        self._has_ended.wait()
        if self in _latest:
            _latest.remove(self)
        if self._error:
            raise self._error


def finish_saving() -> None:
    """Waits for the save, unless something already has."""
    while _latest:
        _latest[0].wait()


@atexit.register
def _fail_if_unreported() -> None:
    for error in (each._error for each in _latest if each._error):
        print("A checkpoint that was being saved in the background has failed:", file=sys.stderr)
        traceback.print_exception(error)
        # No handler here can set the exit status, and os._exit would skip Python's own clean-up.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
