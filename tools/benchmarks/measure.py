"""Measures the tables of docs/executor-benchmarks.md and docs/benchmarks.md again.

Each benchmark is a script that prints Markdown tables. It runs several times, each time in new
processes, and a number that differs between the runs becomes a range. With no NAME, all but
dry-run-512 run, which takes about 25 minutes on two idle cores.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?)")


@dataclass(frozen=True)
class Benchmark:
    command: str
    runs: int
    quick: str = ""  # the options for its smallest settings


_DRY_RUN = "dry_run/dry_run_benchmark.py"
_TINY_JOB = "--tensor 1 --pipeline 2 --data 1 --microbatches 2 --layers 2 --length 256"
BENCHMARKS = {
    "transformer": Benchmark("python/transformer_benchmark.py", 3, "--quick"),
    "around-blocks": Benchmark(
        "python/transformer_benchmark.py --around-blocks --turns 3", 2, "--quick"
    ),
    "large": Benchmark("executor/benchmark.py large", 3, "--turns 1 --schedules ONE_F_ONE_B"),
    "small": Benchmark("executor/benchmark.py small", 3, "--turns 1"),
    "python": Benchmark("python/python_benchmark.py", 2, "--quick"),
    "one-rank": Benchmark("python/python_benchmark.py --one-rank", 2, "--quick"),
    "buffers": Benchmark("executor/benchmark.py memory", 1),
    "sharding": Benchmark("python/sharding_benchmark.py", 3, "--turns 1 --schedules zb_v"),
    "split-backward": Benchmark("split_backward/split_backward_benchmark.py", 2, "--turns 1"),
    "planning": Benchmark("python/planning_benchmark.py", 2, "llama-3-70b"),
    "compiler": Benchmark("compiler/compiler_benchmark.py speed", 2),
    "torch-schedule": Benchmark("compiler/compiler_benchmark.py peer", 2, "--microbatches 64"),
    "search": Benchmark("compiler/compiler_benchmark.py zero-bubble auto", 1),
    "tune": Benchmark("compiler/compiler_benchmark.py tune", 1),
    "dry-run": Benchmark(f"{_DRY_RUN} --microbatches 4", 1, _TINY_JOB),
    "dry-run-512": Benchmark(f"{_DRY_RUN} --pipeline 8 --data 8 --microbatches 2", 1, _TINY_JOB),
}


def merged(lines: tuple[str, ...]) -> str:
    """The same line of several runs, with a range for each number that differs."""
    pieces = []
    for index, versions in enumerate(zip(*map(NUMBER.split, lines), strict=True)):
        if len(set(versions)) == 1:
            pieces.append(versions[0])
        elif index % 2 == 0:
            raise ValueError(f"the runs differ in more than their numbers: {lines}")
        else:
            ordered = sorted(versions, key=lambda number: float(number.replace(",", "")))
            pieces.append(f"{ordered[0]} to {ordered[-1]}")
    return "".join(pieces)


def measure(name: str, arguments: argparse.Namespace) -> bool:
    benchmark = BENCHMARKS[name]
    script, *options = benchmark.command.split()
    python = arguments.megatron_python if script == _DRY_RUN else sys.executable
    command = [python, HERE / script, *options, *benchmark.quick.split() * arguments.quick]
    runs = arguments.runs or (1 if arguments.quick else benchmark.runs)
    start, outputs = time.monotonic(), []
    for _ in range(runs):
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(f"## {name} failed\n\n{result.stdout}{result.stderr}", flush=True)
            return False
        outputs.append(result.stdout.strip().splitlines())
    took = f"{runs} run{'s' * (runs > 1)} in {time.monotonic() - start:.0f} s"
    print(f"## {name}: {took}, at a load of {os.getloadavg()[0]:.1f}\n")
    print(*map(merged, zip(*outputs, strict=True)), sep="\n", end="\n\n", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--runs", type=int, choices=range(1, 100), metavar="N", help="of each")
    parser.add_argument("--quick", action="store_true", help="only see that each one works")
    parser.add_argument("--list", action="store_true", help="only print the names that would run")
    parser.add_argument("--megatron-python", default=sys.executable, help="for the dry runs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    names = arguments.names or [name for name in BENCHMARKS if name != "dry-run-512"]
    if arguments.list:
        print(*names)
        return 0
    results = [measure(name, arguments) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
