"""Starts a job's tasks, and waits for all of them. The hub decides when a run is over."""

from __future__ import annotations

import contextlib
import os
import resource
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from _ppc_dry import hub
from _ppc_dry.launch.cluster import refuse
from _ppc_dry.launch.host_names import LOOPBACK


class Job(NamedTuple):
    id: str
    launcher: str
    tasks: int  # on all nodes
    nodes: int
    devices_per_node: int


class Output(NamedTuple):
    """Where a stream goes: to a file, or else to the launcher's own, each line after the label."""

    file: str = ""
    label: str = ""


class Task(NamedTuple):
    number: int
    node: int
    command: list[str]
    environment: dict[str, str]
    stdout: Output = Output()
    stderr: Output = Output()


class _Labeller:
    def __init__(self) -> None:
        self._pipes = selectors.DefaultSelector()

    def pipe(self, label: str, stream: int) -> int:
        reading, writing = os.pipe()
        self._pipes.register(reading, selectors.EVENT_READ, (label.encode(), stream, bytearray()))
        return writing

    def run(self) -> None:
        while self._pipes.get_map():
            for key, _ in self._pipes.select():
                label, stream, pending = key.data
                data = os.read(key.fd, 1 << 16)
                pending += data or (b"\n" if pending else b"")
                *lines, pending[:] = pending.split(b"\n")
                with contextlib.suppress(BrokenPipeError):
                    for line in lines:
                        os.write(stream, label + line + b"\n")
                if not data:
                    self._pipes.unregister(key.fd)
                    os.close(key.fd)


def _start(job: Job, task: Task, labeller: _Labeller) -> subprocess.Popen[bytes]:
    environment = {
        **task.environment,
        "PPC_DRY_JOB": job.id,
        "PPC_DRY_TASK": str(task.number),
        "PPC_DRY_TASKS": str(job.tasks),
        "PPC_DRY_TASK_PID": "",
        "PPC_DRY_NODE": str(task.node),
        "PPC_DRY_DEVICES": str(job.devices_per_node),
    }
    if "MASTER_ADDR" in environment:
        environment["MASTER_ADDR"] = LOOPBACK
    with contextlib.ExitStack() as opened:
        streams: list[Any] = []
        for stream, output in ((1, task.stdout), (2, task.stderr)):
            target = output.file or (output.label and labeller.pipe(output.label, stream))
            streams.append(opened.enter_context(open(target, "ab")) if target else None)
        return subprocess.Popen(task.command, env=environment, stdout=streams[0], stderr=streams[1])


def become(command: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        refuse(f"cannot run {command[0]}: {error.strerror}", "check its path and permissions")


def run(job: Job, tasks: Iterable[Task]) -> int:
    """Returns the status of the first task that failed, as a shell would give it, or 0."""
    hub.ask(
        "launch",
        job=job.id,
        tasks=job.tasks,
        nodes=job.nodes,
        devices_per_node=job.devices_per_node,
        launcher=job.launcher,
    )
    sys.stdout.flush()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the labels' pipes
    labeller = _Labeller()
    running = {}
    statuses = []

    def ended(task: Task, status: int) -> None:
        statuses.append(128 - status if status < 0 else status)
        hub.tell("task_end", job=job.id, task=task.number, status=statuses[-1])

    for task in tasks:
        try:
            process = _start(job, task, labeller)
        except OSError as error:
            print(
                f"{job.launcher}: cannot run {task.command[0]}: {error.strerror}", file=sys.stderr
            )
            ended(task, 127)
        else:
            running[process.pid] = (task, process)
    labelling = threading.Thread(target=labeller.run, daemon=True)
    labelling.start()
    while running:
        pid, status = os.wait()
        if pid in running:
            task, process = running.pop(pid)
            process.returncode = os.waitstatus_to_exitcode(status)
            ended(task, process.returncode)
    labelling.join(timeout=5)  # A task may have left a process behind that holds its pipe.
    return next(filter(None, statuses), 0)
