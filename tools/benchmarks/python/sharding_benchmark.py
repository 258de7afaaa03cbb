"""Measures a sharded Llama at 2 x 2 beside torch.distributed.pipelining with FSDP2 or DTensor.

    torchrun --standalone --nproc-per-node 4 sharding_benchmark.py

All sides have the same partition, run in the same processes, and take turns step by step. It exits
with 1 if a target is missed, or if their weights differ after the steps.
"""

import argparse
import ctypes
import gc
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ppc
import torch
import torch.distributed as dist
from python_benchmark import SCHEDULES, milliseconds, say
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformer_benchmark import (
    CPU,
    LOWEST_RATIO,
    MICROBATCHES,
    PARTITIONS,
    VOCABULARY,
    cut_by_hand,
    llama,
    tokens,
)

LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD, M_TRIM_THRESHOLD = -3, -1


class Heap(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 5),
    )


@dataclass
class Side:
    name: str
    model: nn.Module
    step: Callable[[], object]
    peak: int = 0


def mapped_bytes() -> int:
    gc.collect()
    LIBC.mallinfo2.restype = Heap
    return int(LIBC.mallinfo2().mapped)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measured(make: Callable[[], Side]) -> Side:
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
    side.peak = int(peak)
    return side


def with_optimizer(passes: Callable[[], object], weights: Any) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(weights, lr=1e-4, eps=1e-5)
    return lambda: (passes(), optimizer.step(), optimizer.zero_grad())


def ours(name: str, schedule: str, **settings: Any) -> Side:
    model, batch = llama(), {"input_ids": tokens(), "labels": tokens()}
    job: Any = {"pipeline": 2, "micro": 1, "accumulation": MICROBATCHES, "schedule": schedule}
    pipe = ppc.parallelize(
        model, example=batch, layers_per_stage=PARTITIONS[schedule], device=CPU, **job, **settings
    )
    step = with_optimizer(partial(pipe.train_step, batch), pipe.parameters())
    return Side(name, model, step)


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


def theirs(name: str, schedule: str, shard: Callable[[nn.Module, Any], None], mesh: Any) -> Side:
    whole, ids, rank = llama(), tokens(), mesh.get_local_rank("pipeline")
    layers, counts = iter(cut_by_hand(whole)), PARTITIONS[schedule]
    stages = []
    for index, count in enumerate(counts):
        module = nn.Sequential(*(next(layers) for _ in range(count)))
        if min(index, 3 - index) != rank:
            module.to("meta")
            continue
        shard(module, mesh["within"])
        group = mesh.get_group("pipeline")
        stages.append(pipelining.PipelineStage(module, index, len(counts), CPU, group=group))
    loss_fn = partial(whole.loss_function, vocab_size=VOCABULARY)
    runner = SCHEDULES[schedule][0](stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn)
    inputs, target = [ids] * stages[0].is_first, ids if stages[-1].is_last else None
    weights = [each for stage in stages for each in stage.submod.parameters()]
    passes = partial(runner.step, *inputs, target=target, return_outputs=False)
    return Side(name, whole, with_optimizer(passes, weights))


def require_same_weights(side: Side, peer: Side) -> None:
    for own, other in zip(side.model.parameters(), peer.model.parameters(), strict=True):
        if not other.is_meta:
            other = other.full_tensor() if hasattr(other, "full_tensor") else other
            torch.testing.assert_close(own.full_tensor(), other, rtol=0, atol=1e-4)


def compare(schedule: str, peer: Side, sides: list[Side], steps: int) -> bool:
    """The first of `sides` has the targets."""
    LIBC.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    LIBC.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    turns = [[milliseconds(x.step, [], CPU) for x in (peer, *sides)] for _ in range(1 + steps)]
    peers, *times = zip(*turns[1:], strict=True)
    say(f"{schedule:12} {peer.name:20} {statistics.median(peers):7.0f} {peer.peak / 2**20:9.0f}")
    is_met = True
    for side, own in zip(sides, times, strict=True):
        require_same_weights(side, peer)
        ratio = statistics.median(other / each for each, other in zip(own, peers, strict=True))
        row = f"{schedule:12} {side.name:20} {statistics.median(own):7.0f} {side.peak / 2**20:9.0f}"
        row += f" {ratio:12.2f} {side.peak / peer.peak:7.2f}"
        if side is sides[0] and (ratio < LOWEST_RATIO or side.peak > peer.peak):
            row, is_met = f"{row}  MISSED", False
        say(row)
    return is_met


def with_zero(schedule: str, mesh: Any) -> tuple[Side, list[Side]]:
    peer = measured(partial(theirs, "FSDP2", schedule, with_fsdp, mesh))
    sides = [
        measured(partial(ours, "zero=3, its limit", schedule, zero=3, memory_bytes=peer.peak)),
        measured(partial(ours, "zero=3, no limit", schedule, zero=3)),
    ]
    return peer, sides


def with_tensor(schedule: str, mesh: Any) -> tuple[Side, list[Side]]:
    peer = measured(partial(theirs, "DTensor", schedule, with_dtensor, mesh))
    return peer, [measured(partial(ours, "tensor=2", schedule, tensor=2))]


def main() -> int:
    comparisons = {"zero": with_zero, "tensor": with_tensor}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed turns in each comparison")
    parser.add_argument("--only", choices=comparisons)
    parser.add_argument("--schedules", nargs="+", choices=PARTITIONS, default=list(PARTITIONS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "within"))
    say(f"{'schedule':12} {'':20} {'ms':>7} {'peak MiB':>9} {'times faster':>12} {'memory':>7}")
    # All memory is measured first, since timing leaves free pages in the heap.
    cases = [
        (schedule, *comparison(schedule, mesh))
        for name, comparison in comparisons.items()
        for schedule in arguments.schedules
        if arguments.only in (None, name)
    ]
    met = [compare(*each, arguments.steps) for each in cases]
    dist.destroy_process_group()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
