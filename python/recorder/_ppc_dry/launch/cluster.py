"""The pretended cluster, and what its launchers share."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from _ppc_dry import hub

DEFAULT_DEVICES = 8


def nodes(default: int = 1) -> int:
    return int(hub.settings()["nodes"] or default)


def devices(default: int = DEFAULT_DEVICES) -> int:
    """On each node: as ppc was told, or else as an outer launcher was."""
    return int(hub.settings()["devices_per_node"] or os.environ.get("PPC_DRY_DEVICES") or default)


def own_node() -> int | None:
    """None unless something like srun or ssh has put this process on a node."""
    node = os.environ.get("PPC_DRY_NODE")
    return None if node is None else int(node)


def refuse(message: str, remedy: str, code: str = "bad-input") -> NoReturn:
    hub.tell("refuse", code=code, message=message, help=remedy)
    sys.exit(1)


def assume(text: str) -> None:
    hub.tell("assume", text=text)


@contextlib.contextmanager
def shared_list(name: str) -> Iterator[list[Any]]:
    """A list that all processes of the run see, locked while it is in use."""
    with open(os.path.join(hub.folder(), f"{name}.json"), "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        before = file.read() or "[]"
        items = json.loads(before)
        yield items
        after = json.dumps(items)
        if after != before:
            file.truncate(0)
            file.write(after)


def new_job_id(launcher: str) -> str:
    with shared_list("jobs") as jobs:
        jobs.append(launcher)
        return f"{launcher}-{len(jobs)}"
