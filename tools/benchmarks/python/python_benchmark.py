"""Times ppc.Pipeline on plain layers, beside torch.distributed.pipelining and ppc's own prediction.

    python python_benchmark.py

Both train the same Python modules in the same two processes, and take turns step by step. It exits
with 1 if they do not compute the same gradients.

    python python_benchmark.py --one-rank

That times one rank, beside a plain PyTorch loop over the same microbatches.
"""

import argparse
import statistics
from dataclasses import dataclass

import peer
import ppc
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from turns import Side, heading, join, ratio, require_same_gradients, row, take_turns

MICROBATCHES = 32
STAGES = {"one_f_one_b": 2, "interleaved": 4, "zb_v": 4}


@dataclass(frozen=True)
class Size:
    blocks: int
    width: int
    rows: int  # in a microbatch
    turns: int

    def layers(self, device: torch.device) -> nn.Sequential:
        torch.manual_seed(0)
        linears = (nn.Linear(self.width, self.width, device=device) for _ in range(self.blocks))
        return nn.Sequential(*(nn.Sequential(linear, nn.ReLU()) for linear in linears))

    def batch(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(1)
        x, y = torch.randn(2, MICROBATCHES * self.rows, self.width, device=device)
        return x, y


SIZES = {"Small": Size(4, 16, 4, turns=20), "Large": Size(8, 512, 256, turns=3)}
ONE_RANK_TURNS = 100


def compare(
    model: ppc.Model, size: Size, schedule: str, turns: int, device: torch.device
) -> list[str]:
    plan = ppc.compile(
        model,
        pipeline=2,
        micro=size.rows,
        accumulation=MICROBATCHES,
        schedule=schedule,
        layers_per_stage=[size.blocks // STAGES[schedule]] * STAGES[schedule],
    )
    (x, y), ours, theirs = size.batch(device), size.layers(device), size.layers(device)
    with ppc.Pipeline(plan, list(ours), F.mse_loss, device=device) as pipe:
        sides = [
            Side(ours, lambda: pipe.train_step(x, y)),
            Side(theirs, peer.step_like(plan, list(theirs), F.mse_loss, x, y)),
        ]
        own, other = take_turns(sides, turns, device)
    require_same_gradients(ours, theirs)
    times = statistics.median(own), plan.simulate().step_seconds * 1000, statistics.median(other)
    return [*(f"{each:,.0f}" for each in times), f"{ratio(other, own):.2f}"]


def two_ranks(quick: bool, device: torch.device) -> None:
    heading(
        "Model", "Schedule", "ppc, ms", "Simulated, ms", "PyTorch, ms", "PyTorch's time over ppc's"
    )
    for name in ["Small"] if quick else SIZES:
        size = SIZES[name]
        x, y = size.batch(device)
        example, layers = (x[: size.rows], y[: size.rows]), list(size.layers(device))
        model = ppc.capture(layers, F.mse_loss, example, profile=True, device=device)
        for schedule in STAGES:
            cells = compare(model, size, schedule, 2 if quick else size.turns, device)
            row(name, peer.TITLES[schedule], *cells)


def overhead(schedule: str, turns: int, device: torch.device) -> list[str]:
    size = SIZES["Small"]
    (x, y), ours, theirs = size.batch(device), size.layers(device), size.layers(device)
    model = ppc.capture(list(ours), F.mse_loss, (x, y), device=device)
    plan = ppc.compile(
        model, world_size=1, micro=size.rows, accumulation=MICROBATCHES, schedule=schedule
    )

    def plain_step() -> None:
        for part, target in zip(x.split(size.rows), y.split(size.rows), strict=True):
            (F.mse_loss(theirs(part), target) / MICROBATCHES).backward()

    with ppc.Pipeline(plan, list(ours), F.mse_loss, device=device) as pipe:
        sides = [Side(ours, lambda: pipe.train_step(x, y)), Side(theirs, plain_step)]
        own, other = take_turns(sides, turns, device)
    require_same_gradients(ours, theirs)
    return [
        *(f"{statistics.median(each):.1f}" for each in (own, other)),
        f"{ratio(own, other):.2f}",
    ]


def one_rank(quick: bool, device: torch.device) -> None:
    heading("Schedule", "ppc, ms", "A plain loop, ms", "ppc's time over the loop's")
    for schedule in ("one_f_one_b", "zb_v"):
        row(peer.TITLES[schedule], *overhead(schedule, 2 if quick else ONE_RANK_TURNS, device))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--one-rank", action="store_true")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--quick", action="store_true", help="two turns, on the small model")
    arguments = parser.parse_args()
    device = join(1 if arguments.one_rank else 2, arguments.device)
    (one_rank if arguments.one_rank else two_ranks)(arguments.quick, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
