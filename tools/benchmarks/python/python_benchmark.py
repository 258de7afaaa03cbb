"""Times ppc.Pipeline beside torch.distributed.pipelining, and beside ppc's own prediction.

    torchrun --standalone --nproc-per-node 2 python_benchmark.py

Both train the same Python modules in the same processes, and take turns step by step. It exits
with 1 if a target is missed, or if the two do not compute the same gradients.

    python python_benchmark.py --one-rank

That times one rank, beside a plain PyTorch loop over the same microbatches. Both run on the CPU,
unless `--device cuda` is given. The targets are for the small model on the CPU.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ppc
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

MICROBATCHES = 32
# PyTorch's schedule, the stages, and how many times faster ppc must be on the small model.
SCHEDULES = {
    "one_f_one_b": (pipelining.Schedule1F1B, 2, 1.2),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 4, 1.5),
    "zb_v": (pipelining.ScheduleZBVZeroBubble, 4, 1.5),
}
# On one rank: the most times as long as the plain loop that a step may take.
OVERHEADS = {"one_f_one_b": 1.1, "zb_v": 1.4}
OVERHEAD_STEPS = 300


@dataclass(frozen=True)
class Size:
    blocks: int
    width: int
    rows: int  # in a microbatch
    steps: int
    tokens: int = 0  # in a row, for a transformer in bfloat16

    def __str__(self) -> str:
        if self.tokens:
            return f"{self.blocks} transformer blocks of width {self.width}, {self.tokens} tokens"
        return f"{self.blocks} x Linear({self.width}, {self.width}) + ReLU, {self.rows} rows"

    def block(self, device: torch.device) -> nn.Module:
        if not self.tokens:
            return nn.Sequential(nn.Linear(self.width, self.width, device=device), nn.ReLU())
        sizes = self.width, self.width // 128, 4 * self.width
        return nn.TransformerEncoderLayer(
            *sizes, 0, batch_first=True, norm_first=True, device=device, dtype=torch.bfloat16
        )

    def layers(self, device: torch.device) -> list[nn.Module]:
        torch.manual_seed(0)
        return [self.block(device) for _ in range(self.blocks)]

    def batch(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(1)
        row = (self.tokens, self.width) if self.tokens else (self.width,)
        dtype = torch.bfloat16 if self.tokens else torch.float32
        x, y = torch.randn(2, MICROBATCHES * self.rows, *row, device=device, dtype=dtype)
        return x, y


SIZES = {
    "small": Size(4, 16, 4, steps=40),
    "large": Size(8, 512, 256, steps=5),
    "transformer": Size(8, 4096, 1, steps=3, tokens=4096),
}


def require_same_gradients(ours: list[nn.Module], theirs: list[nn.Module]) -> None:
    """In bfloat16 they differ more, since PyTorch sums the microbatches in 16 bits."""
    pairs = zip(nn.ModuleList(ours).parameters(), nn.ModuleList(theirs).parameters(), strict=True)
    for own, other in pairs:
        assert (own.grad is None) == (other.grad is None)
        if own.grad is not None and other.grad is not None:
            tolerance = 0.03 if own.grad.dtype == torch.bfloat16 else 1e-4
            assert (own.grad - other.grad).norm() <= tolerance * other.grad.norm()


def seconds(step: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def pytorch_step(
    plan: ppc.Plan, layers: list[nn.Module], loss_fn: Any, x: Any, y: Any
) -> Callable[[], object]:
    stages = [
        pipelining.PipelineStage(
            nn.Sequential(*(layers[i] for i in stage.layers)),
            index,
            len(plan.stages),
            x.device,
        )
        for index, stage in enumerate(plan.stages)
        if stage.rank == dist.get_rank()
    ]
    kind = SCHEDULES[plan.schedule][0]
    schedule = kind(stages if len(stages) > 1 else stages[0], plan.accumulation, loss_fn)
    inputs, target = [x] * stages[0].is_first, y if stages[-1].is_last else None
    return lambda: schedule.step(*inputs, target=target, return_outputs=False)


def milliseconds(
    step: Callable[[], object], layers: list[nn.Module], device: torch.device
) -> float:
    """From a common start until the last rank is done."""
    nn.ModuleList(layers).zero_grad()
    dist.all_reduce(torch.zeros(()))
    elapsed = torch.tensor(seconds(step, device))
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) * 1000


def compare(
    model: ppc.Model, size: Size, schedule: str, device: torch.device
) -> tuple[float, float, float]:
    """The median steps of ppc and PyTorch, and the simulator's."""
    stages = SCHEDULES[schedule][1]
    plan = ppc.compile(
        model,
        pipeline=2,
        micro=size.rows,
        accumulation=MICROBATCHES,
        schedule=schedule,
        layers_per_stage=[size.blocks // stages] * stages,
    )
    (x, y), ours, theirs = size.batch(device), size.layers(device), size.layers(device)
    with ppc.Pipeline(plan, ours, F.mse_loss, device=device) as pipe:
        peer = pytorch_step(plan, theirs, F.mse_loss, x, y)
        turns = [
            (
                milliseconds(lambda: pipe.train_step(x, y), ours, device),
                milliseconds(peer, theirs, device),
            )
            for _ in range(1 + size.steps)
        ]
    require_same_gradients(ours, theirs)
    own, other = map(statistics.median, zip(*turns[1:], strict=True))
    return own, other, plan.simulate().step_seconds * 1000


def has_targets(name: str, device: torch.device) -> bool:
    return name == "small" and device.type == "cpu"


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def measure(name: str, device: torch.device) -> bool:
    size = SIZES[name]
    x, y = size.batch(device)
    example = x[: size.rows], y[: size.rows]
    model = ppc.capture(size.layers(device), F.mse_loss, example, profile=True, device=device)
    say(f"\n{size}")
    say(f"{'schedule':12} {'ppc ms':>8} {'PyTorch ms':>11} {'ratio':>6} {'simulated ms':>13}")
    all_met = True
    for schedule, (_, _, target) in SCHEDULES.items():
        own, other, simulated = compare(model, size, schedule, device)
        met = not has_targets(name, device) or other / own >= target
        all_met &= met
        row = f"{schedule:12} {own:8.1f} {other:11.1f} {other / own:6.2f} {simulated:13.1f}"
        say(row if met else f"{row}  MISSED {target}")
    return all_met


def overhead(name: str, schedule: str, device: torch.device) -> bool:
    size = SIZES[name]
    (x, y), ours, theirs = size.batch(device), size.layers(device), size.layers(device)
    model = ppc.capture(ours, F.mse_loss, (x, y), device=device)
    plan = ppc.compile(
        model, world_size=1, micro=size.rows, accumulation=MICROBATCHES, schedule=schedule
    )
    whole = nn.Sequential(*theirs)

    def plain_step() -> None:
        for part, target in zip(x.split(size.rows), y.split(size.rows), strict=True):
            (F.mse_loss(whole(part), target) / MICROBATCHES).backward()

    def turn() -> tuple[float, float]:
        nn.ModuleList(ours + theirs).zero_grad()
        return seconds(lambda: pipe.train_step(x, y), device), seconds(plain_step, device)

    with ppc.Pipeline(plan, ours, F.mse_loss, device=device) as pipe:
        turns = [
            turn() for _ in range(1 + (OVERHEAD_STEPS if has_targets(name, device) else size.steps))
        ]
    require_same_gradients(ours, theirs)
    own, other = map(statistics.median, zip(*turns[1:], strict=True))
    met: bool = not has_targets(name, device) or own / other <= OVERHEADS[schedule]
    row = f"{name:12} {schedule:12} {own * 1000:8.2f} {other * 1000:8.2f} {own / other:6.2f}"
    print(row if met else f"{row}  MISSED {OVERHEADS[schedule]}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES)
    parser.add_argument("--one-rank", action="store_true")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    device, names = torch.device("cpu"), ["small"] if arguments.one_rank else ["small", "large"]
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        names = ["small", "transformer"]
    names = arguments.only or names
    if arguments.one_rank:
        print(f"{'model':12} {'schedule':12} {'ppc ms':>8} {'loop ms':>8} {'ratio':>6}")
        results = [overhead(name, each, device) for name in names for each in OVERHEADS]
    else:
        dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
        results = [measure(name, device) for name in names]
        dist.destroy_process_group()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
