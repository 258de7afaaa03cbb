"""The line to the `ppc` process, which sees all ranks. tools/dry_run/hub.h has the messages."""

import functools
import json
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

_LENGTHS = struct.Struct("<II")
_exit = os._exit  # The recorder replaces it with one that logs an end.
_thread = threading.local()
before_stop: list[Callable[[], None]] = []


def folder() -> str:
    return "/.ppc"


@functools.cache
def settings() -> dict[str, Any]:
    with open(os.path.join(folder(), "settings.json"), "rb") as file:
        found: dict[str, Any] = json.load(file)
    return found


def _connection() -> socket.socket:
    connection: socket.socket | None = getattr(_thread, "connection", None)
    if connection is None:
        connection = _thread.connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect(os.path.join(folder(), "hub"))
        is_main = threading.current_thread() is threading.main_thread()
        tell("hello", process=os.getpid(), main=is_main)
    return connection


def _forget_the_parents_connection() -> None:
    if (connection := _thread.__dict__.pop("connection", None)) is not None:
        connection.close()


os.register_at_fork(after_in_child=_forget_the_parents_connection)


def tell(op: str, payload: bytes = b"", /, **fields: Any) -> None:
    header = json.dumps({"op": op, **fields}).encode()
    _connection().sendall(_LENGTHS.pack(len(header), len(payload)) + header + payload)


def _receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += _connection().recv(size - len(data), socket.MSG_WAITALL) or _exit(1)
    return data


def ask(op: str, payload: bytes = b"", /, **fields: Any) -> tuple[dict[str, Any], bytes]:
    tell(op, payload, **fields)
    header_size, payload_size = _LENGTHS.unpack(_receive(_LENGTHS.size))
    data = _receive(header_size + payload_size)
    header = json.loads(data[:header_size])
    if header.get("stop"):
        stop()
    return header, data[header_size:]


def stop() -> NoReturn:
    """Leaves the log without an end, as that of a rank which had more to do."""
    try:
        for action in before_stop:
            action()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        _exit(0)
