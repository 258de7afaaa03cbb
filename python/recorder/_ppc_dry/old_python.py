"""Stops a run whose Python is too old to load the rest of this package."""

import json
import os
import socket
import struct
import sys


def refuse() -> None:
    version = sys.version.split()[0]
    hello = {"op": "hello", "process": os.getpid(), "main": True}
    refusal = {
        "op": "refuse",
        "code": "bad-input",
        "message": f"{sys.executable} is Python {version}, and a dry run needs 3.11 or later",
        "help": "run the job with a newer Python",
    }
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.path.join(os.environ["PPC_DRY_RUN"], "hub"))
    for message in (hello, refusal):
        header = json.dumps(message).encode()
        connection.sendall(struct.pack("<II", len(header), 0) + header)
    os._exit(1)
