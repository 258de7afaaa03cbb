"""Starts the recorder in every Python process of a command that ppc runs.

`ppc record` writes this folder into the trace and puts it first on PYTHONPATH. Nothing happens
until the process imports PyTorch itself, so launchers and unrelated programs start as before.
`ppc dry-run` uses the same folder, and starts `_ppc_dry` instead.
That Python may be any, so this file keeps to old syntax.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_WATCHED = "torch.distributed.distributed_c10d"
_SUPPORTED = sys.version_info >= (3, 11)
_DRY_RUN = "PPC_DRY_RUN" in os.environ


class _AfterImport:
    """Installs the hooks as soon as c10d is loaded, before anyone can import names from it."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _WATCHED or self._searching:
            return None
        if _DRY_RUN:
            old_python.refuse()
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            if module.__name__ == _WATCHED and _SUPPORTED:
                _ppc_hooks.install(module, os.path.dirname(_HERE))
            elif module.__name__ == _WATCHED:
                sys.stderr.write("ppc record: cannot record a Python older than 3.11\n")

        spec.loader.exec_module = execute_and_hook
        return spec


def _run_the_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if os.path.basename(entry) != os.path.basename(_HERE)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if _SUPPORTED:
    # Now, since the script may replace sys.path before it imports PyTorch.
    import _ppc_hooks
elif _DRY_RUN:
    from _ppc_dry import old_python
if _SUPPORTED and _DRY_RUN:
    from _ppc_dry import start

    start.main(_run_the_shadowed_sitecustomize)
else:
    sys.meta_path.insert(0, _AfterImport())
    _run_the_shadowed_sitecustomize()
