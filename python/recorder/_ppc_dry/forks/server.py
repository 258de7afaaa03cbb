"""Forks a child for each client, and tells the client how that child ended."""

import contextlib
import fcntl
import gc
import marshal
import os
import resource
import select
import signal
import socket
import stat
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from _ppc_dry import hub
from _ppc_dry.forks import heap, preload, quick_exit
from _ppc_dry.forks.client import open_descriptors
from _ppc_dry.forks.program import Program
from _ppc_dry.forks.seeds import Seeds
from _ppc_dry.forks.watch import Task, Watch

_LINGER_MS = 3000  # for late clients, once no child is left
_exit = os._exit  # The recorder replaces it with one that logs an end.


class _Client(NamedTuple):
    task: Task
    descriptors: list[int]


def _receive(connection: socket.socket, count: int) -> _Client | None:
    size, descriptors, _, _ = socket.recv_fds(connection, 4, count)
    try:
        with connection.makefile("rb") as stream:
            task = Task(*marshal.loads(stream.read(int.from_bytes(size, "little"))))
    except (EOFError, ConnectionError):  # The client was killed.
        for descriptor in descriptors:
            os.close(descriptor)
        return None
    return _Client(task, descriptors)


def _answer(connection: socket.socket, line: str) -> None:
    with contextlib.suppress(ConnectionError):
        connection.sendall(os.fsencode(line) + b"\n", socket.MSG_NOSIGNAL)


class _Loop:
    def __init__(self, listener: socket.socket, descriptor_count: int, watch: Watch) -> None:
        self._listener = listener
        self._descriptor_count = descriptor_count
        self._watch = watch
        self._clients: dict[int, socket.socket] = {}  # by the pid of the child
        self._poll = select.poll()

    def serve(self) -> _Client:
        """Returns only in a child."""
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        woken, wake = os.pipe2(os.O_NONBLOCK)
        handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        wakeup = signal.set_wakeup_fd(wake)
        self._poll.register(woken, select.POLLIN)
        self._poll.register(self._listener, select.POLLIN)
        client = None
        while client is None:
            events = self._poll.poll(None if self._clients else _LINGER_MS)
            if not events:
                _exit(0)
            ready = dict(events)
            self._end_the_abandoned(ready)
            if woken in ready:
                os.read(woken, 1 << 16)
                self._reap()
            if self._listener.fileno() in ready:
                client = self._accept()
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)
        for connection in (self._listener, *self._clients.values()):
            connection.close()
        os.close(woken)
        os.close(wake)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return client

    def _accept(self) -> _Client | None:
        connection, _ = self._listener.accept()
        connection.settimeout(None)  # An import may have set a default.
        client = _receive(connection, self._descriptor_count)
        if client is None:
            connection.close()
            return None
        difference = self._watch.first_difference(client.task)
        _answer(connection, difference)
        if difference:
            connection.close()
        elif (pid := _fork()) == 0:
            connection.close()
            return client
        else:
            self._clients[pid] = connection
            self._poll.register(connection, select.POLLIN)
        for descriptor in client.descriptors:
            os.close(descriptor)
        return None

    def _end_the_abandoned(self, ready: dict[int, int]) -> None:
        """Whoever killed a client meant its child."""
        for pid, connection in self._clients.items():
            if connection.fileno() in ready:
                self._poll.unregister(connection)
                os.kill(pid, signal.SIGTERM)

    def _reap(self) -> None:
        while self._clients and (ended := os.waitpid(-1, os.WNOHANG))[0] != 0:
            if (connection := self._clients.pop(ended[0], None)) is not None:
                _answer(connection, str(os.waitstatus_to_exitcode(ended[1])))
                with contextlib.suppress(KeyError):
                    self._poll.unregister(connection)
                connection.close()


def _fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # of native thread pools, which survive a fork
        return os.fork()


def _detach(descriptors: list[int]) -> None:
    """Lets go of the first client's streams, but keeps their numbers taken. Collects the output."""
    os.setsid()
    for number in descriptors:
        path = os.path.join(hub.folder(), f"output-{os.getpid()}")
        opened = os.open(path, os.O_RDWR | os.O_CREAT)
        os.unlink(path)
        os.dup2(opened, number)
        os.close(opened)


def _collected_output() -> dict[int, bytes]:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    return {number: os.pread(number, os.fstat(number).st_size, 0) for number in (1, 2)}


def _reopen(number: int) -> None:
    """Ranks must not share their position in a file that an import opened."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(number).st_mode):
            flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            opened = os.open(f"/proc/self/fd/{number}", flags)
            os.lseek(opened, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(opened, number, os.get_inheritable(number))
            os.close(opened)


def run(
    listener: socket.socket,
    program: Program,
    descriptors: list[int],
    varying: list[str],
    begin_task: Callable[[], None],
) -> None:
    """Returns only in a child, which has become a client's task."""

    def fork_tasks() -> None:
        try:
            output = _collected_output()
            opened = set(open_descriptors()) - {listener.fileno(), *descriptors}
            seeds.before_forks()
            quick_exit.before_forks()
            gc.collect()
            gc.freeze()
            heap.fill_gaps()  # A collection would write to every object, and so copy its page.
            client = _Loop(listener, len(descriptors), watch).serve()
        except BaseException:  # It must not reach the import that this was called from.
            _exit(1)
        for number, received in zip(descriptors, client.descriptors, strict=True):
            os.dup2(received, number)
            os.close(received)
        for number in opened:
            _reopen(number)
        for number, text in output.items():
            with open(number, "wb", closefd=False) as stream:
                stream.write(text)
        watch.become(client.task)
        seeds.after_fork()
        begin_task()

    _detach(descriptors)
    quick_exit.install()
    seeds = Seeds()
    with Watch(varying, fork_tasks) as watch:
        preload.run(program, watch.name_the_program)
