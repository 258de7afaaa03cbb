"""Tells the hub what a process met, and where."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from _ppc_log import describe, telling_frames

from _ppc_dry import hub


def stack() -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(sys._getframe(1)))


def here() -> list[dict[str, Any]]:
    return telling_frames(stack())


@functools.cache
def assume(text: str) -> None:
    hub.tell("assume", text=text)


class _Thread(threading.local):
    trials = 0


_thread = _Thread()


@contextlib.contextmanager
def trying_a_kernel(name: str) -> Iterator[None]:
    """A custom operator's Python may come to code for a GPU. Its fake kernel is next, then."""
    _thread.trials += 1
    try:
        yield
    except Exception as error:
        assume(
            f"the operator `{name}` makes no further call where it raised {describe(error)}; its "
            "fake kernel took over"
        )
    finally:
        _thread.trials -= 1


def give_up(message: str, remedy: str) -> NoReturn:
    """Ends the run as undecided. An exception could be caught, and the job take another path."""
    if _thread.trials:
        raise NotImplementedError(message)
    hub.tell("undecided", message=message, help=remedy, frames=here())
    hub.stop()
