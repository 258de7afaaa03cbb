"""What this interpreter was asked to run."""

import os
import sys
from typing import NamedTuple

_LAUNCHERS = ("torchrun", "deepspeed", "ds", "accelerate", "accelerate-launch")
_LAUNCHER_MODULES = ("torch.distributed.", "deepspeed.launcher.", "accelerate.commands.")


class Program(NamedTuple):
    command: list[str]  # the interpreter's flags, up to and with the script or module
    name: str
    is_module: bool

    def is_launcher(self) -> bool:
        if self.is_module:
            return self.name.startswith(_LAUNCHER_MODULES)
        return os.path.basename(self.name) in _LAUNCHERS


def current() -> Program | None:
    """None unless it is a script's file or a module."""
    command = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if sys.argv[0] == "-m":
        is_joined = command[-1].startswith("-")  # as in -mtrain
        return Program(command, command[-1].partition("m")[2] if is_joined else command[-1], True)
    if sys.argv[0] != "-c" and os.path.isfile(sys.argv[0]):
        return Program(command, sys.argv[0], False)
    return None
