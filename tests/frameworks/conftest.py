import importlib.util
import os
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")

_spec = importlib.util.spec_from_file_location(
    "cli", Path(__file__).parents[1] / "tools" / "cli" / "conftest.py"
)
_cli = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_cli)
ppc = _cli.ppc
