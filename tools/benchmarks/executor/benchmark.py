"""Measures ppc's executor beside torch.distributed.pipelining; see docs/executor-benchmarks.md.

Exits with 1 if a target is missed, or if the two do not compute the same loss and gradients.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from dataclasses import replace

from cases import Case, Measurement
from measure_torch import PATIENCE_SECONDS, TorchRanks, torch_ranks

# Stages, and how many times faster than PyTorch the small model must be.
SCHEDULES = {"GPIPE": (2, 2.0), "ONE_F_ONE_B": (2, 2.0), "INTERLEAVED": (4, 2.5), "ZB_V": (4, 2.5)}
MAX_HEAP_GROWTH = 16 * 1024
# These fill slowly, which would look like a leak: c10d's record of its last collectives, and the
# freed blocks that malloc keeps for each thread.
NO_CACHES = {"TORCH_FR_BUFFER_SIZE": "0", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


def measure_ppc(case: Case, *flags: str, **variables: str) -> Measurement:
    command = ["ppc-executor-benchmark", *flags, "--blocks", *map(str, case.blocks)]
    for name in ("schedule", "ranks", "width", "rows", "microbatches", "steps"):
        command += [f"--{name}", str(getattr(case, name))]
    command += ["--eval"] if case.evaluate else []
    output = subprocess.check_output(
        command, env=os.environ | variables, text=True, timeout=PATIENCE_SECONDS
    )
    ranks = sorted(map(json.loads, output.splitlines()), key=lambda rank: rank["rank"])
    return Measurement(
        step_ms=ranks[0]["step_ms"],
        loss=ranks[0]["loss"],
        gradient_squares=sum(rank["gradient_squares"] for rank in ranks),
        receive_bytes=max(rank["receive_bytes"] for rank in ranks),
        heap_growth=max(rank["heap_bytes"][1] - rank["heap_bytes"][0] for rank in ranks),
    )


def warm_times(measurement: Measurement) -> list[float]:
    """PyTorch infers shapes in its first step, and both fill their allocators."""
    return measurement.step_ms[max(1, len(measurement.step_ms) // 5) :]


def compare_times(
    peer: TorchRanks, case: Case, rounds: int, flags: list[str]
) -> tuple[float, float]:
    """The two take turns, so that a busy spell of the machine slows both."""
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(rounds):
        own, other = measure_ppc(case, *flags), peer.measure(case)
        for name in ("loss", "gradient_squares"):
            if not math.isclose(getattr(own, name), getattr(other, name), rel_tol=1e-4):
                sys.exit(f"{case}: {name} is {getattr(own, name)}, not {getattr(other, name)}")
        ours += warm_times(own)
        theirs += warm_times(other)
    return statistics.median(ours), statistics.median(theirs)


def verdict(met: bool) -> str:
    return "" if met else "  MISSED"


def speed(peer: TorchRanks, model: str, arguments: argparse.Namespace) -> bool:
    blocks, width, rows, steps = (4, 16, 4, 25) if model == "small" else (8, 512, 256, 4)
    alone = measure_ppc(Case("ONE_F_ONE_B", (blocks,), width, rows, steps, ranks=1))
    print(f"\n{blocks} x Linear({width}, {width}) + ReLU, 32 microbatches of {rows} rows")
    print(f"one process: {statistics.median(warm_times(alone)):.1f} ms a step")
    print(f"{'schedule':12} {'ppc ms':>8} {'PyTorch ms':>11} {'ratio':>6} {'target':>7}")
    all_met = True
    for schedule in arguments.schedules:
        stages, target = SCHEDULES[schedule]
        target = target if model == "small" else 1.0
        case = Case(schedule, (blocks // stages,) * stages, width, rows, steps)
        flags = ["--gloo-only"] if arguments.gloo_only else []
        ours, theirs = compare_times(peer, case, arguments.rounds, flags)
        met = theirs / ours >= target
        all_met &= met
        row = f"{schedule:12} {ours:8.1f} {theirs:11.1f} {theirs / ours:6.2f} {target:7.1f}"
        print(row + verdict(met), flush=True)
    return all_met


def memory(peer: TorchRanks) -> bool:
    print("\nreceive buffers in KiB, for messages of 64 KiB, at 8 and 128 microbatches")
    training = Case("ONE_F_ONE_B", (2, 2), width=128, rows=128, steps=1)
    all_met = True
    for name, case in [
        ("1F1B", training),
        ("evaluation, 1 + 7 blocks", replace(training, blocks=(1, 7), evaluate=True)),
    ]:
        sizes = [replace(case, microbatches=count) for count in (8, 128)]
        ours = [measure_ppc(size).receive_bytes // 1024 for size in sizes]
        theirs = [peer.measure(size).receive_bytes // 1024 for size in sizes]
        all_met &= ours[0] == ours[1]
        print(f"{name:26} ppc {ours}  PyTorch {theirs}" + verdict(ours[0] == ours[1]))
    long_run = Case("ONE_F_ONE_B", (2, 2), width=16, rows=4, steps=1000)
    growth = measure_ppc(long_run, **NO_CACHES).heap_growth
    flat = growth <= MAX_HEAP_GROWTH
    print(f"heap in use from step 100 to step 1,000: {growth:+} bytes" + verdict(flat))
    return all_met and flat


def main() -> int:
    parts = ["small", "large", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=list(SCHEDULES))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--gloo-only", action="store_true", help="ppc uses no shared memory")
    arguments = parser.parse_args()
    with torch_ranks() as peer:
        results = [
            memory(peer) if part == "memory" else speed(peer, part, arguments)
            for part in arguments.only
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
