"""Hands a task's process over to a fork server, and starts that server if there is none."""

import contextlib
import marshal
import os
import socket
import sys
import time
import zlib
from collections.abc import Callable
from typing import NoReturn

from _ppc_dry.forks import program

_SERVERS = 2  # Each has its own hash seed, so that ranks disagree on the order of a set.
# The interpreter and native libraries read these where the server cannot see it.
_READ_IN_C = ("PYTHON", "LD_", "LC_", "LANG", "OMP_", "MKL_", "PPC_DRY_JOB")
_EXIT_AS_TOLD = 'read -r status; case $status in -*) kill "$status" $$;; esac; exit "${status:-1}"'


def open_descriptors() -> list[int]:
    listed = os.listdir("/proc/self/fd")  # has the listing's own, which is closed by now
    return sorted(int(each) for each in listed if os.path.lexists(f"/proc/self/fd/{each}"))


def _address(running: program.Program, descriptors: list[int], varying: list[str]) -> str:
    # The parity of the bits differs between neighbours along every axis of a mesh.
    parity = int(os.environ["PPC_DRY_TASK"]).bit_count() % _SERVERS
    key = (
        (sys.executable, running.command, os.getcwd(), descriptors, varying),
        sorted(item for item in os.environ.items() if item[0].startswith(_READ_IN_C)),
        None if running.is_launcher() else parity,
    )
    return f"\0ppc-forks-{zlib.crc32(ascii(key).encode())}"


def _connect(address: str) -> tuple[socket.socket, socket.socket | None]:
    """Also returns the listening end, to the first process that asks."""
    listener = None
    while True:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(address) == 0:
            return connection, listener
        connection.close()
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
        except OSError:  # Another process has bound it, and is about to listen.
            listener.close()
            listener = None
            time.sleep(0.01)


def _request(connection: socket.socket, descriptors: list[int]) -> str | None:
    """The answer is "" if a child has taken over, else what differs. None if the server died."""
    request = marshal.dumps((sys.argv, sys.orig_argv, dict(os.environ)))
    with contextlib.suppress(ConnectionError):
        socket.send_fds(connection, [len(request).to_bytes(4, "little")], descriptors)
        connection.sendall(request)
        with connection.makefile("rb", buffering=0) as answers:  # The status may follow at once.
            if answer := answers.readline():
                return os.fsdecode(answer[:-1])
    return None


def _wait_in_little_memory(connection: socket.socket) -> NoReturn:
    os.dup2(connection.fileno(), 0)
    os.execve("/bin/sh", ["sh", "-c", _EXIT_AS_TOLD], {})


def hand_over(begin_task: Callable[[], None]) -> None:
    """Calls `begin_task`, and returns, in the process that is to run the program."""
    running = program.current()
    descriptors = open_descriptors()
    is_worth_it = int(os.environ.get("PPC_DRY_TASKS", "0")) > _SERVERS
    varying: list[str] = []
    while running is not None and is_worth_it and descriptors[:3] == [0, 1, 2]:
        connection, listener = _connect(_address(running, descriptors, varying))
        if listener is not None:
            if os.fork() == 0:
                connection.close()
                from _ppc_dry.forks import server

                server.run(listener, running, descriptors, varying, begin_task)
                return
            listener.close()
        with connection:
            difference = _request(connection, descriptors)
            if difference == "":
                _wait_in_little_memory(connection)
        if difference is None:
            break
        varying.append(difference)  # The next server forks before anything reads it.
    begin_task()
