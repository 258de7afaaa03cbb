"""Makes a Python process believe that it runs on its pretended node."""

import functools
import os
from typing import Any

from _ppc_dry.imports import after_import

LOOPBACK = "127.0.0.1"


def name_of(node: int) -> str:
    return f"node{node}"


def node_of(name: object) -> "int | None":
    is_ours = isinstance(name, str) and name.startswith("node") and name[4:].isdecimal()
    return int(str(name)[4:]) if is_ours else None


def _own_name() -> str:
    return name_of(int(os.environ.get("PPC_DRY_NODE", "0")))


def _resolved(host: Any) -> Any:
    return host if node_of(host) is None else LOOPBACK


def _with_host(function: Any) -> Any:
    @functools.wraps(function)
    def resolving(host: Any, *args: Any, **kwargs: Any) -> Any:
        return function(_resolved(host), *args, **kwargs)

    return resolving


def _with_address(method: Any) -> Any:
    @functools.wraps(method)
    def resolving(self: Any, address: Any) -> Any:
        if isinstance(address, tuple) and address:
            address = (_resolved(address[0]), *address[1:])
        return method(self, address)

    return resolving


def _patch_socket(socket: Any) -> None:
    socket.gethostname = _own_name
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        setattr(socket, name, _with_host(getattr(socket, name)))
    for name in ("bind", "connect", "connect_ex"):
        setattr(socket.socket, name, _with_address(getattr(socket.socket, name)))


def install() -> None:
    real = os.uname()

    def uname() -> os.uname_result:
        # Not os.environ, where a fork server would take any call for a question about the task.
        node = vars(os.environ)["_data"].get(b"PPC_DRY_NODE", b"0")
        return os.uname_result((real[0], name_of(int(node)), real[2], real[3], real[4]))

    os.uname = uname
    after_import("socket", _patch_socket)
