"""Which device a process is on, and where a device argument points."""

import os
import sys

import torch
from _ppc_log import module_of

from _ppc_dry import hub, progress
from _ppc_dry.hollow.blocks import HOST, UNPLACED

_DEFAULT_DEVICES = 8
current = 0


def _on_the_node() -> int:
    given = os.environ.get("PPC_DRY_DEVICES") or hub.settings()["devices_per_node"]
    return int(given or _DEFAULT_DEVICES)


def visible() -> list[str]:
    """The node's devices that this process sees, in its own order."""
    present = [str(index) for index in range(_on_the_node())]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return present
    return [name for each in listed.split(",") if (name := each.strip()) not in ("", "-1")]


def checked(index: int) -> int:
    if index != current and index >= len(visible()):
        raise RuntimeError(
            f"CUDA error: invalid device ordinal {index}; this node has {len(visible())} devices"
        )
    return index


def of_device(device: torch.device) -> int:
    if device.type != "cuda":
        return HOST
    return current if device.index is None else checked(device.index)


def of_cpp_allocation() -> int:
    """C++ asks for "the CPU" where it means the place of some tensor that it has."""
    if progress.in_backward():
        return current
    frame = sys._getframe(1)
    while frame.f_back is not None and module_of(frame).startswith("_ppc"):
        frame = frame.f_back
    return current if module_of(frame) == "torch.nn.parallel.distributed" else UNPLACED
