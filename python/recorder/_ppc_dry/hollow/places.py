"""Which device a process is on, and where a device argument points."""

import os
import sys

import torch
from _ppc_log import module_of

from _ppc_dry import progress
from _ppc_dry.launch import cluster

# A place is a device's index, or one of these. PyTorch's C++ takes every tensor for one on the CPU,
# so what it allocates is unplaced until it meets a tensor whose place is known.
HOST = -1
UNPLACED = -2

DDP = "torch.nn.parallel.distributed"
EXECUTOR = "ppc._train.pipeline"
current = 0
latest = 0  # where the script last put a tensor, which needs no set_device
of_executor = UNPLACED  # ppc's own


def visible() -> list[str]:
    """The node's devices that this process sees, in its own order."""
    present = [str(index) for index in range(cluster.devices())]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return present
    return [name for each in listed.split(",") if (name := each.strip()) not in ("", "-1")]


def name_of(index: int) -> str:
    """The same for every process that uses this device."""
    names = visible()
    node = os.environ.get("PPC_DRY_NODE", "0")
    return f"device {names[index] if index < len(names) else index} of node {node}"


def checked(index: int) -> int:
    if index not in (current, latest) and index >= len(visible()):
        raise RuntimeError(
            f"CUDA error: invalid device ordinal {index}; this node has {len(visible())} devices"
        )
    return index


def of_device(device: torch.device) -> int:
    global latest
    if device.type != "cuda":
        return HOST
    latest = current if device.index is None else checked(device.index)
    return latest


def caller() -> str:
    """The module that called into PyTorch's C++."""
    frame = sys._getframe(1)
    while frame.f_back is not None and module_of(frame).startswith(("_ppc", "torch._ops")):
        frame = frame.f_back
    return module_of(frame)


def is_called_by_ppc() -> bool:
    """Its package makes no call that depends on one rank's values."""
    return caller().startswith("ppc.")


def of_cpp_allocation() -> int:
    """C++ asks for "the CPU" where it means the place of some tensor that it has."""
    if progress.in_backward() or (module := caller()) == DDP:
        return latest
    return of_executor if module == EXECUTOR else UNPLACED
