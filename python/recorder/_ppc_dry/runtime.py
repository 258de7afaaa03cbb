"""Turns a process that has just imported PyTorch into one of a dry run."""

import ctypes
import importlib
import sys

from _ppc_dry import hub

# What PyTorch imports at first use. A fork server does it once for all its ranks.
_IMPORTED_LATE = ("torch._dynamo", "torch.distributed.tensor", "torch.utils.checkpoint", "sympy")


def _refuse(message: str, remedy: str) -> None:
    hub.tell("refuse", code="bad-input", message=message, help=remedy)
    hub.stop()


def _require_a_fit_pytorch() -> None:
    torch = sys.modules["torch"]
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
        _refuse(f"the job's PyTorch is {torch.__version__}", "use PyTorch 2.11 or later")
    if not torch.distributed.is_available():
        _refuse("the job's PyTorch was built without torch.distributed", "use an official build")
    count = getattr(ctypes.CDLL(None), "ppc_hollow_allocations", lambda: 0)
    before = count()
    torch.empty(1 << 20)
    if count() == before:
        _refuse(
            "this build of PyTorch does not let a dry run allocate its tensors",
            "use an official build for Linux",
        )


def install() -> None:
    _require_a_fit_pytorch()
    from _ppc_dry import endings, executors, frameworks, steps  # noqa: F401 - ppc looks for it
    from _ppc_dry.gpu import autocast, cuda, kernels, tensors
    from _ppc_dry.hollow import checkpoints, mode, reads, safetensors_files, storages
    from _ppc_dry.ranks import backends, world

    for part in (cuda, tensors, autocast, kernels, storages, checkpoints, reads, backends, world):
        part.install()
    for part in (safetensors_files, steps, endings, frameworks, mode):
        part.install()


def warm_up() -> None:
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
