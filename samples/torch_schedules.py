"""Runs schedules on PyTorch's own pipeline runtime, and compares the gradients with one process.

    torchrun --standalone --nproc-per-node 2 samples/torch_schedules.py [ORDER.csv...]

With no CSV files, it runs PyTorch's schedules with and without `defer_pp_recv`, and writes each to
a file for `ppc verify`. Otherwise it runs those compute orders, from `ppc export --to torch-csv`.
"""

import argparse
import datetime
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

WIDTH = 8
LOSS = torch.nn.functional.mse_loss
# Each schedule, and whether it places its stages in a V.
BUILT_IN = {
    "Interleaved1F1B": False,
    "LoopedBFS": False,
    "InterleavedZeroBubble": False,
    "ZBVZeroBubble": True,
    "DualPipeV": True,
}


def gradient_error(
    make_schedule: Callable[[list[Any]], Any], own_stages: list[int], stages: int, microbatches: int
) -> float:
    """The largest error of any rank's gradients, relative to the largest gradient."""
    torch.manual_seed(0)
    blocks = [
        torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(stages)
    ]
    x, y = torch.randn(2, 4 * microbatches, WIDTH)
    parameters = [parameter for stage in own_stages for parameter in blocks[stage].parameters()]
    expected = torch.autograd.grad(LOSS(torch.nn.Sequential(*blocks)(x), y), parameters)

    cpu = torch.device("cpu")
    schedule = make_schedule(
        [pipelining.PipelineStage(blocks[i], i, stages, cpu) for i in own_stages]
    )
    schedule.step(*([x] if 0 in own_stages else []), target=y if stages - 1 in own_stages else None)
    pairs = zip(parameters, expected, strict=True)
    error = torch.stack(
        [(got.grad - want).abs().max() / want.abs().max() for got, want in pairs]
    ).max()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    return float(error)


def built_in(name: str, defer: bool, microbatches: int, path: Path, stages: list[Any]) -> Any:
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages, microbatches, LOSS, defer_pp_recv=defer
    )
    if dist.get_rank() == 0:
        schedule._dump_csv(path)
    return schedule


def loaded(microbatches: int, path: Path, stages: list[Any]) -> Any:
    schedule = _PipelineScheduleRuntime(stages, microbatches, loss_fn=LOSS)
    schedule._load_csv(path)
    return schedule


def run_built_in(folder: Path) -> Iterator[tuple[Path, float]]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    microbatches = 2 * ranks
    folder.mkdir(parents=True, exist_ok=True)
    for name, vee in BUILT_IN.items():
        own_stages = [rank, 2 * ranks - 1 - rank if vee else ranks + rank]
        for defer in (False, True):
            path = folder / f"{name}{'.deferred' * defer}.csv"
            make = partial(built_in, name, defer, microbatches, path)
            yield path, gradient_error(make, own_stages, 2 * ranks, microbatches)


def run_orders(paths: list[Path]) -> Iterator[tuple[Path, float]]:
    for path in paths:
        rows = [re.findall(r"(\d+)F(\d+)", line) for line in path.read_text().splitlines()]
        stages, microbatches = (
            1 + max(int(cell[i]) for row in rows for cell in row) for i in (0, 1)
        )
        own_stages = sorted({int(stage) for stage, _ in rows[dist.get_rank()]})
        yield (
            path,
            gradient_error(partial(loaded, microbatches, path), own_stages, stages, microbatches),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--folder", type=Path, default=Path("schedules"), help="for those files")
    parser.add_argument("orders", type=Path, nargs="*")
    arguments = parser.parse_args()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    results = run_orders(arguments.orders) if arguments.orders else run_built_in(arguments.folder)
    for path, error in results:
        if dist.get_rank() == 0:
            verdict = "right" if error < 1e-4 else "WRONG"
            print(f"{path.name:<36} {verdict} gradients, error {error:.0e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
