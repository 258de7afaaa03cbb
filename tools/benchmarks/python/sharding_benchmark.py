"""Measures a sharded Llama at 2 x 2 beside torch.distributed.pipelining with FSDP2 or DTensor.

    python sharding_benchmark.py

All sides have the same partition, run in the same four processes, and take turns step by step. It
exits with 1 if their weights differ after the steps.
"""

import argparse
import ctypes
import gc
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peer
import ppc
import torch
import torch.distributed as dist
from llama import Llama
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from turns import CPU, Side, heading, join, ratio, row, take_turns

LLAMA = Llama(blocks=4, width=512, heads=8, vocabulary=2048, tokens=128, microbatches=4)
SCHEDULES = "one_f_one_b", "zb_v"
LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD, M_TRIM_THRESHOLD = -3, -1


class Heap(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 5),
    )


@dataclass
class Measured:
    name: str
    side: Side
    peak: int


def mapped_bytes() -> int:
    gc.collect()
    LIBC.mallinfo2.restype = Heap
    return int(LIBC.mallinfo2().mapped)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measured(name: str, make: Callable[[], Side]) -> Measured:
    """Each large block has pages of its own here, so the count misses no library's buffers."""
    LIBC.mallopt(M_MMAP_THRESHOLD, 64 << 10)
    before = mapped_bytes()
    side = make()
    side.step()
    held = mapped_bytes() - before
    Path("/proc/self/clear_refs").write_text("5")
    start = resident("VmRSS")
    side.step()
    peak = torch.tensor(held + resident("VmHWM") - start)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return Measured(name, side, int(peak))


def with_optimizer(passes: Callable[[], object], weights: Any) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(weights, lr=1e-4, eps=1e-5)
    return lambda: (passes(), optimizer.step(), optimizer.zero_grad())


def ours(schedule: str, **settings: Any) -> Side:
    model, batch = LLAMA.model(CPU), dict.fromkeys(("input_ids", "labels"), LLAMA.ids(CPU))
    settings |= {
        "pipeline": 2,
        "micro": 1,
        "accumulation": LLAMA.microbatches,
        "schedule": schedule,
    }
    partition = LLAMA.layers_per_stage(schedule)
    pipe = ppc.parallelize(model, example=batch, layers_per_stage=partition, device=CPU, **settings)
    return Side(model, with_optimizer(partial(pipe.train_step, batch), pipe.parameters()))


def with_fsdp(stage: nn.Module, mesh: Any) -> None:
    """As torchtitan has it in a pipeline, weights stay whole between the microbatches."""
    for each in (*stage, stage):
        fully_shard(each, mesh=mesh, reshard_after_forward=False)


def with_dtensor(stage: nn.Module, mesh: Any) -> None:
    for name, module in list(stage.named_modules()):
        if isinstance(module, nn.Embedding):
            parallelize_module(module, mesh, RowwiseParallel(input_layouts=Replicate()))
        elif name.endswith(("o_proj", "down_proj")):
            parallelize_module(module, mesh, RowwiseParallel())
        elif isinstance(module, nn.Linear):
            layout = None if name.endswith("_proj") else Replicate()
            parallelize_module(module, mesh, ColwiseParallel(output_layouts=layout))


def theirs(schedule: str, shard: Callable[[nn.Module, Any], None], mesh: Any) -> Side:
    whole, ids, rank = LLAMA.model(CPU), LLAMA.ids(CPU), mesh.get_local_rank("pipeline")
    layers, counts = iter(LLAMA.cut_by_hand(whole)), LLAMA.layers_per_stage(schedule)
    stages = []
    for index, count in enumerate(counts):
        module = nn.Sequential(*(next(layers) for _ in range(count)))
        if min(index, 3 - index) != rank:
            module.to("meta")
            continue
        shard(module, mesh["within"])
        group = mesh.get_group("pipeline")
        stages.append(pipelining.PipelineStage(module, index, len(counts), CPU, group=group))
    passes = peer.step_of(stages, schedule, LLAMA.microbatches, LLAMA.loss_fn(whole), ids, ids)
    weights = [each for stage in stages for each in stage.submod.parameters()]
    return Side(whole, with_optimizer(passes, weights))


def require_same_weights(side: Side, reference: Side) -> None:
    for own, other in zip(side.model.parameters(), reference.model.parameters(), strict=True):
        if not other.is_meta:
            other = other.full_tensor() if hasattr(other, "full_tensor") else other
            torch.testing.assert_close(own.full_tensor(), other, rtol=0, atol=1e-4)


def compare(schedule: str, sides: list[Measured], turns: int) -> None:
    """The first of `sides` is PyTorch's."""
    LIBC.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    LIBC.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    other = sides[0]
    # Measuring their memory has warmed them up.
    others, *times = take_turns([each.side for each in sides], turns, warm_up=0)
    for own, steps in zip(sides[1:], times, strict=True):
        require_same_weights(own.side, other.side)
        peaks = (f"{each.peak / 2**20:.0f} MiB" for each in (own, other))
        row(own.name, other.name, peer.TITLES[schedule], f"{ratio(others, steps):.2f}", *peaks)


def with_zero(schedule: str, mesh: Any) -> list[Measured]:
    fsdp = measured("FSDP2", partial(theirs, schedule, with_fsdp, mesh))
    sharded = partial(ours, schedule, zero=3)
    limited = measured("`zero=3`, limited", partial(sharded, memory_bytes=fsdp.peak))
    return [fsdp, limited, measured("`zero=3`", sharded)]


def with_tensor(schedule: str, mesh: Any) -> list[Measured]:
    dtensor = measured("DTensor", partial(theirs, schedule, with_dtensor, mesh))
    return [dtensor, measured("`tensor=2`", partial(ours, schedule, tensor=2))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, choices=range(1, 1000), default=3, metavar="N")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    arguments = parser.parse_args()
    join(4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "within"))
    # All memory is measured first, since timing leaves free pages in the heap.
    cases = [
        (schedule, comparison(schedule, mesh))
        for comparison in (with_zero, with_tensor)
        for schedule in arguments.schedules
    ]
    heading(
        "ppc", "PyTorch", "Schedule", "PyTorch's time over ppc's", "ppc's peak", "PyTorch's peak"
    )
    for schedule, sides in cases:
        compare(schedule, sides, arguments.turns)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
