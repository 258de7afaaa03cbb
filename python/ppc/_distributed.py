"""What ppc takes from torch.distributed: the cluster, the store and the device."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ppc._errors import bad_input, fault
from ppc._layers import Layer

T = TypeVar("T")


@dataclass(frozen=True)
class Rendezvous:
    store: dist.Store
    rank: int
    world: int
    store_host: int | None  # the rank whose process serves the store


def _was_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def world_size() -> int | None:
    if dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ["WORLD_SIZE"]) if _was_launched() else None


def nodes_and_devices(world: int) -> tuple[int, int]:
    """One node, unless the launcher says how many ranks share each."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", "0")) if world == world_size() else 0
    return (world // local, local) if local > 0 and world % local == 0 else (1, world)


def _await_ranks(wait: Callable[[], object], device: torch.device, seconds: float) -> None:
    """On a thread of its own, since torch.distributed's waits do not notice Ctrl-C."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                outcome.set_result(wait())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    deadline = time.monotonic() + seconds
    # In short turns: Python may hear of a signal only when a wait ends.
    while thread.is_alive() and time.monotonic() < deadline:
        thread.join(0.1)
    if not outcome.done():
        raise fault(
            "run-failed",
            f"not all {world_size()} ranks arrived within {seconds:g} s",
            "look at the other ranks' output, or raise startup_timeout",
        )
    outcome.result()


def _join(device: torch.device, seconds: float = math.inf) -> bool:
    """Under a launcher, starts torch.distributed if the trainer has not. Says whether it runs."""
    if not dist.is_initialized() and _was_launched():
        backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
        _await_ranks(lambda: dist.init_process_group(backend), device, seconds)
    return bool(dist.is_initialized())


def rendezvous(planned_world: int, device: torch.device, seconds: float) -> Rendezvous:
    if not _join(device, seconds):
        if planned_world == 1:
            return Rendezvous(dist.HashStore(), 0, 1, None)
        raise bad_input(
            f"the plan is for {planned_world} ranks, but torch.distributed is not running",
            f"start the script with `torchrun --nproc-per-node {planned_world}`, or call "
            "torch.distributed.init_process_group first",
        )
    store = served = dist.distributed_c10d._get_default_store()
    while isinstance(served, dist.PrefixStore):
        served = served.underlying_store
    by_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = 0 if isinstance(served, dist.TCPStore) and not by_launcher else None
    return Rendezvous(store, dist.get_rank(), dist.get_world_size(), host)


def gather(value: T, device: torch.device) -> list[T]:
    """Every rank's value, on every rank."""
    if not _join(device):
        return [value]
    values = [value] * dist.get_world_size()
    _await_ranks(lambda: dist.all_gather_object(values, value), device, math.inf)
    return values


def choose_device(asked: torch.device | str | None, layers: list[Layer]) -> torch.device:
    """Where the layers already are, or else this rank's GPU if torch.distributed uses NCCL."""
    if asked is None:
        devices = (each.device for layer in layers for each in layer.parameters())
        uses_nccl = dist.is_initialized() and "nccl" in dist.get_backend_config()
        fallback = "cuda" if uses_nccl and torch.cuda.is_available() else "cpu"
        asked = next((each for each in devices if each.type not in ("cpu", "meta")), fallback)
    try:
        device = torch.device(asked)
    except (RuntimeError, TypeError):
        raise bad_input(f"{asked!r} is not a device", "use `cpu` or `cuda`") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise bad_input(
            f"this process cannot run on the device `{device}`",
            "use `cpu`, or `cuda` with a GPU and a CUDA build of PyTorch",
        )
    if device.index is not None:
        return device
    # A launcher may show each rank only its own GPU.
    local = os.environ.get("LOCAL_RANK") if torch.cuda.device_count() > 1 else None
    return torch.device("cuda", int(local) if local else torch.cuda.current_device())


def own_random_state(device: torch.device) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch.random.fork_rng(
        [] if device.type == "cpu" else [device]
    )
    return context
