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

from ppc._base.errors import bad_input, fault
from ppc._base.layers import Layer
from ppc._cluster import dry_run
from ppc._cluster.devices import local_world_size, read_number, select
from ppc._cluster.store import confine_to_loopback, connect, is_served_by_launcher, meet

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


class _Deadline:
    """Waits for other ranks, in a way that Ctrl-C can end."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    def poll(self, done: Callable[[], bool], sleep: Callable[[float], object] = time.sleep) -> None:
        pause = 0.001
        while not done():
            if time.monotonic() > self._end:
                raise fault(
                    "run-failed",
                    f"not all {world_size()} ranks arrived within {self._seconds:g} s",
                    "look at the other ranks' output, or raise startup_timeout",
                )
            sleep(pause)
            pause = min(1.25 * pause, 0.1)

    def call(self, blocking: Callable[[], T], device: torch.device) -> T:
        """On a thread of its own, since torch.distributed's waits do not notice Ctrl-C."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                    outcome.set_result(blocking())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self.poll(lambda: not thread.is_alive(), thread.join)
        return outcome.result()


def _is_one_node(world: int) -> bool:
    """False where the launcher does not say."""
    if (local := local_world_size()) is not None:
        return local == world
    return world == 1 or os.environ.get("SLURM_JOB_NUM_NODES") == "1"


def _start(device: torch.device, deadline: _Deadline) -> None:
    rank, world, port = (read_number(name) or 0 for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    host = os.environ["MASTER_ADDR"]
    if rank >= world or port > 65535:
        raise bad_input(
            f"RANK is {rank}, WORLD_SIZE {world} and MASTER_PORT {port}",
            "set RANK below WORLD_SIZE, and MASTER_PORT below 65536",
        )
    serves = rank == 0 and not is_served_by_launcher()
    try:
        store = deadline.call(lambda: connect(host, port, serves, _is_one_node(world)), device)
        store = meet(store, rank, world, deadline.poll)
        confine_to_loopback(store, host, world, deadline.poll)
    except (dist.DistError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise fault(
            "run-failed",
            f"rank {rank} cannot {'serve' if serves else 'reach'} the store at {host}:{port}: "
            f"{reason}",
            "set MASTER_PORT to a free port"
            if serves
            else "look at rank 0's output, and check MASTER_ADDR and MASTER_PORT",
        ) from error
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    deadline.call(
        lambda: dist.init_process_group(backend, store=store, rank=rank, world_size=world), device
    )


def _has_used_nccl() -> bool:
    groups = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    cuda = torch.device("cuda")
    backends = (each._get_backend(cuda) for each in groups if cuda in each._device_types)
    return any(getattr(each, "_is_initialized", bool)() for each in backends)


def _join(device: torch.device, seconds: float = math.inf) -> bool:
    """Under a launcher, starts torch.distributed if the trainer has not. Says whether it runs."""
    # It lets the executor give each group a stream. NCCL reads it once, at its first use.
    if device.type == "cuda" and not _has_used_nccl():
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if not dist.is_initialized() and _was_launched():
        _start(device, _Deadline(seconds))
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
    host = 0 if isinstance(served, dist.TCPStore) and not is_served_by_launcher() else None
    return Rendezvous(store, dist.get_rank(), dist.get_world_size(), host)


def gather(value: T, device: torch.device) -> list[T]:
    """Every rank's value, on every rank."""
    if not _join(device):
        return [value]
    values = [value] * dist.get_world_size()
    _Deadline(math.inf).call(lambda: dist.all_gather_object(values, value), device)
    return values


def choose_device(asked: torch.device | str | None, layers: list[Layer]) -> torch.device:
    """Where the layers already are, or else this rank's GPU. A GPU becomes the current one."""
    if asked is None:
        devices = (each.device for layer in layers for each in layer.parameters())
        asked = next((each for each in devices if each.type not in ("cpu", "meta")), None)
    return dry_run.adopt(select(asked))


def own_random_state(device: torch.device) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch.random.fork_rng(
        [] if device.type == "cpu" else [device]
    )
    return context
