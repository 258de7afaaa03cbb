"""Makes a Python process believe that it runs on its pretended node. The sandbox resolves these."""

from __future__ import annotations

import os

from _ppc_dry.imports import after_import

LOOPBACK = "127.0.0.1"


def name_of(node: int) -> str:
    return f"node{node}"


def node_of(name: str) -> int | None:
    return int(name[4:]) if name.startswith("node") and name[4:].isdecimal() else None


def _own_name() -> str:
    return name_of(int(os.environ.get("PPC_DRY_NODE", "0")))


def install() -> None:
    real = os.uname()

    def uname() -> os.uname_result:
        # Not os.environ, where a fork server would take any call for a question about the task.
        node = vars(os.environ)["_data"].get(b"PPC_DRY_NODE", b"0")
        return os.uname_result((real[0], name_of(int(node)), real[2], real[3], real[4]))

    os.uname = uname
    after_import("socket", lambda socket: setattr(socket, "gethostname", _own_name))
