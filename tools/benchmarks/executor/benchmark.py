"""Measures ppc's executor beside torch.distributed.pipelining; see docs/executor-benchmarks.md.

Exits with 1 if the two do not compute the same loss and gradients, or if ppc's memory grows.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from cases import Case, Measurement
from measure_torch import TorchRanks, torch_ranks

# The title and the stages.
SCHEDULES = {
    "GPIPE": ("GPipe", 2),
    "ONE_F_ONE_B": ("1F1B", 2),
    "INTERLEAVED": ("Interleaved", 4),
    "ZB_V": ("ZB-V", 4),
}
# Blocks, width, rows, the steps in a turn, and the turns.
MODELS = {"small": (4, 16, 4, 3, 8), "large": (8, 512, 256, 1, 4)}
MAX_HEAP_GROWTH = 16 * 1024
# These fill slowly, which would look like a leak: c10d's record of its last collectives, and the
# freed blocks that malloc keeps for each thread.
NO_CACHES = {"TORCH_FR_BUFFER_SIZE": "0", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}

Turn = Callable[[], Measurement]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


@contextmanager
def ppc_ranks(case: Case, *flags: str, **variables: str) -> Iterator[Turn]:
    """The ranks sleep between turns. The executor's own deadline ends a turn that hangs."""
    command = ["ppc-executor-benchmark", *flags, "--blocks", *map(str, case.blocks)]
    for name in ("schedule", "ranks", "width", "rows", "microbatches", "steps"):
        command += [f"--{name}", str(getattr(case, name))]
    command += ["--eval"] if case.evaluate else []

    def turn() -> Measurement:
        assert process.stdin is not None and process.stdout is not None
        os.write(process.stdin.fileno(), bytes(case.ranks))
        lines = [process.stdout.readline() for _ in range(case.ranks)]
        if not all(lines):
            sys.exit(f"ppc did not finish {case}")
        ranks = list(map(json.loads, lines))
        return Measurement(
            step_ms=max((rank["step_ms"] for rank in ranks), key=sum),
            loss=ranks[0]["loss"],
            gradient_squares=sum(rank["gradient_squares"] for rank in ranks),
            receive_bytes=max(rank["receive_bytes"] for rank in ranks),
            heap_growth=max(rank["heap_bytes"][1] - rank["heap_bytes"][0] for rank in ranks),
        )

    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | variables) as process:
        yield turn


def take_turns(sides: list[Turn], turns: int) -> list[list[float]]:
    """Each side's mean step in each turn. Every other turn goes in the reverse order."""
    # PyTorch infers shapes in its first step, and all fill their allocators.
    first, *others = (side() for side in sides)
    for other in others:
        for name in ("loss", "gradient_squares"):
            if not math.isclose(getattr(first, name), getattr(other, name), rel_tol=1e-4):
                sys.exit(f"{name} differs: {getattr(first, name)} and {getattr(other, name)}")
    times: list[list[float]] = [[] for _ in sides]
    for turn in range(turns):
        for side, steps in list(zip(sides, times, strict=True))[:: 1 if turn % 2 else -1]:
            steps.append(statistics.mean(side().step_ms))
    return times


def speed(peer: TorchRanks, model: str, arguments: argparse.Namespace) -> None:
    blocks, width, rows, steps, turns = MODELS[model]
    times = "PyTorch, ms", "ppc by Gloo alone, ms", "ppc by shared memory, ms"
    heading("Schedule", *times, "Ratio by Gloo alone", "Ratio by shared memory")
    for schedule in arguments.schedules:
        title, stages = SCHEDULES[schedule]
        case = Case(schedule, (blocks // stages,) * stages, width, rows, steps)
        # PyTorch is in the middle, so that each route's turn is next to its turn.
        with ppc_ranks(case, "--gloo-only") as gloo, ppc_ranks(case) as shared:
            sides: list[Turn] = [gloo, partial(peer.turn, case), shared]
            by_gloo, theirs, by_memory = take_turns(sides, arguments.turns or turns)
        medians = map(statistics.median, (theirs, by_gloo, by_memory))
        ratios = (
            statistics.median(other / own for own, other in zip(ours, theirs, strict=True))
            for ours in (by_gloo, by_memory)
        )
        row(title, *(f"{each:,.0f}" for each in medians), *(f"{each:.2f}" for each in ratios))


def one_turn(case: Case, **variables: str) -> Measurement:
    with ppc_ranks(case, **variables) as turn:
        return turn()


def memory(peer: TorchRanks) -> None:
    heading("Case", "ppc, 8 microbatches", "ppc, 128", "PyTorch, 8", "PyTorch, 128")
    training = Case("ONE_F_ONE_B", (2, 2), width=128, rows=128, steps=1)
    for name, case in [
        ("1F1B", training),
        ("Evaluation, stages of 1 and 7 blocks", replace(training, blocks=(1, 7), evaluate=True)),
    ]:
        sizes = [replace(case, microbatches=count) for count in (8, 128)]
        ours = [one_turn(size).receive_bytes for size in sizes]
        theirs = [peer.turn(size).receive_bytes for size in sizes]
        row(name, *(f"{each // 1024:,} KiB" for each in ours + theirs))
        if ours[0] != ours[1]:
            sys.exit("ppc's receive buffers grow with the microbatches")
    long_run = Case("ONE_F_ONE_B", (2, 2), width=16, rows=4, steps=1000)
    growth = one_turn(long_run, **NO_CACHES).heap_growth
    heading("Steps", "Growth of the heap in use")
    row("100 to 1,000", f"{growth:,} bytes")
    if growth > MAX_HEAP_GROWTH:
        sys.exit(f"ppc's heap grew by more than {MAX_HEAP_GROWTH:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=[*MODELS, "memory"])
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=list(SCHEDULES))
    parser.add_argument("--turns", type=int, choices=range(1, 1000), metavar="N")
    arguments = parser.parse_args()
    with torch_ranks() as peer:
        for table in arguments.tables:
            if table == "memory":
                memory(peer)
            else:
                speed(peer, table, arguments)


if __name__ == "__main__":
    main()
