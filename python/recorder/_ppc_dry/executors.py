"""What ppc's own package asks of a dry run. Its side is in ppc/_cluster/dry_run.py."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from _ppc_dry import steps
from _ppc_dry.hollow import blocks, places


def adopt(device: torch.device) -> None:
    """From now on, the executor's tensors and those of capture are on this device."""
    places.of_executor = places.of_device(device)
    steps.STEPS.rely_on_being_told()
    if places.of_executor >= 0:
        _pretend_with_fakes()


@functools.cache
def _pretend_with_fakes() -> None:
    """As with real tensors, only Python is told of the device: autograd would need a driver."""
    make, true_device = FakeTensor.__new__, FakeTensor.device.fget

    def make_on_host(kind: Any, mode: Any, meta: Any, device: Any, *args: Any, **kw: Any) -> Any:
        is_cuda = torch.device(device).type == "cuda"
        return make(kind, mode, meta, torch.device("cpu") if is_cuda else device, *args, **kw)

    def device(tensor: Any) -> Any:
        found = true_device(tensor)
        return torch.device("cuda", places.of_executor) if found.type == "cpu" else found

    FakeTensor.__new__ = staticmethod(make_on_host)
    FakeTensor.device = property(device)
    FakeTensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")


def on_device(tensor: torch.Tensor) -> torch.Tensor:
    if (block := blocks.block_of(tensor)).place == places.UNPLACED:
        block.move(places.of_executor)
    elif block.place == places.HOST:  # a part of the receive buffer, which is counted already
        block.place = places.of_executor
    return tensor


@contextlib.contextmanager
def training_step(module: Any) -> Iterator[None]:
    """The executor's backward passes do not go through Python."""
    steps.STEPS.begin_step(module)
    yield
    steps.STEPS.note_backward()
