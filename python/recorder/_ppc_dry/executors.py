"""What ppc's own executor asks of a dry run. Its side is in ppc/_cluster/dry_run.py."""

import torch

from _ppc_dry import steps
from _ppc_dry.hollow import blocks, places


def adopt(device: torch.device) -> None:
    """What the executor allocates from now on is on this device."""
    places.of_executor = places.of_device(device)


def on_device(tensor: torch.Tensor) -> torch.Tensor:
    """A message lies in a part of the executor's receive buffer, which is counted already."""
    blocks.block_of(tensor).place = places.of_executor
    return tensor


def note_backward() -> None:
    steps.STEPS.note_backward()
