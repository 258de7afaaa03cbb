"""What the benchmarks on several ranks share: a rank's start, timed turns, and a table's rows."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

CPU = torch.device("cpu")


def _take_gpu() -> torch.device:
    """NCCL refuses two ranks on one GPU of a host, so ranks that share one pose as hosts."""
    gpus, rank = torch.cuda.device_count(), int(os.environ["RANK"])
    if gpus == 0:
        sys.exit("--device cuda needs a GPU and a CUDA build of PyTorch; or use --device cpu")
    if gpus < int(os.environ["WORLD_SIZE"]):
        os.environ.update(NCCL_HOSTID=f"ppc-{os.getppid()}-{rank}", NCCL_NET="Socket")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # It would listen on a fixed port.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # As ppc would; NCCL reads it once.
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


def join(ranks: int, device_type: str = "cpu") -> torch.device:
    """Returns this rank's device. A script that no launcher started starts again under torchrun."""
    if "RANK" not in os.environ:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        os.execve(sys.executable, launcher + sys.argv, os.environ | {"OMP_NUM_THREADS": "1"})
    if int(os.environ["WORLD_SIZE"]) != ranks:
        sys.exit(f"this benchmark needs {ranks} ranks; run it with no launcher, and it starts them")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    device = _take_gpu() if device_type == "cuda" else CPU
    dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo")
    return device


@dataclass
class Side:
    model: nn.Module
    step: Callable[[], Any]
    result: Any = None  # of the last step


def _milliseconds(side: Side, device: torch.device) -> float:
    """From a common start until the last rank's device is done."""
    synchronize = torch.get_device_module(device).synchronize
    side.model.zero_grad()
    synchronize()
    dist.all_reduce(torch.zeros(()))
    start = time.perf_counter()
    side.result = side.step()
    synchronize()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) * 1000


def take_turns(
    sides: Sequence[Side], turns: int, device: torch.device = CPU, warm_up: int = 1
) -> list[list[float]]:
    """Each side's steps, in milliseconds. Every other turn goes in the reverse order."""
    times: list[list[float]] = [[] for _ in sides]
    for turn in range(warm_up + turns):
        for side, own in list(zip(sides, times, strict=True))[:: -1 if turn % 2 else 1]:
            own.append(_milliseconds(side, device))
    return [own[warm_up:] for own in times]


def ratio(these: Sequence[float], those: Sequence[float]) -> float:
    """Steps of one turn are divided, since a slow spell of the machine meets both."""
    return statistics.median(this / that for this, that in zip(these, those, strict=True))


def require_same_gradients(ours: nn.Module, theirs: nn.Module) -> None:
    """In bfloat16 they differ more, since PyTorch sums the microbatches in 16 bits."""
    for (name, own), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (own.grad is None) == (other.grad is None), f"only one side has a gradient of {name}"
        if own.grad is not None and other.grad is not None:
            tolerance = 0.03 if own.grad.dtype == torch.bfloat16 else 1e-4
            apart, size = (own.grad - other.grad).float().norm(), other.grad.float().norm()
            assert apart <= tolerance * size, f"the gradients of {name} differ by {apart} of {size}"


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def row(*cells: object) -> None:
    say("| " + " | ".join(map(str, cells)) + " |")


def heading(*cells: str) -> None:
    say(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
