"""Measures what `ppc dry-run` costs for each rank of a 70-billion-parameter megatron-core job.

    python dry_run_benchmark.py              # 64 ranks
    python dry_run_benchmark.py --data 16    # 512 ranks

Run it with a Python that has megatron-core, as `tools/dev benchmark dry-run`
does. The costs are those of ppc and of every process that it starts, divided by the ranks. It
exits with 1 if the job is not verified.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
DEVICES_PER_NODE = 8
SIZES = {"tensor": 8, "pipeline": 4, "data": 2, "microbatches": 8, "layers": 80, "length": 4096}
SAMPLE_SECONDS = 0.5
# Reading PSS walks a process's page tables, so it gets only this share of the time.
MEMORY_SAMPLING_SHARE = 0.1


@dataclass(frozen=True)
class Process:
    pid: int
    started: int
    cpu_seconds: float


def read_proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def process_tree(root: int) -> list[Process]:
    children: dict[int, list[Process]] = defaultdict(list)
    tree = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        # The fields after the name, which may hold spaces. See proc_pid_stat(5).
        if fields := read_proc(pid, "stat").rpartition(")")[2].split():
            ticks = int(fields[11]) + int(fields[12])
            process = Process(pid, int(fields[19]), ticks / os.sysconf("SC_CLK_TCK"))
            children[int(fields[1])].append(process)
            if pid == root:
                tree.append(process)
    for process in tree:
        tree.extend(children[process.pid])
    return tree


def memory_bytes(pid: int) -> int:
    """Its share of the pages that it maps, and its page tables."""
    lines = (read_proc(pid, "smaps_rollup") + read_proc(pid, "status")).splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Pss:", "VmPTE:")))


@dataclass
class Usage:
    wall_seconds: float = 0
    peak_bytes: int = 0
    cpu_by_process: dict[tuple[int, int], float] = field(default_factory=dict)

    def cpu_seconds(self) -> float:
        """Samples miss a process's last moments. rusage misses those that nobody waited for."""
        waited = resource.getrusage(resource.RUSAGE_CHILDREN)
        return max(sum(self.cpu_by_process.values()), waited.ru_utime + waited.ru_stime)


def watch(command: subprocess.Popen[bytes]) -> Usage:
    usage = Usage()
    start = memory_due = time.monotonic()
    while command.poll() is None:
        tree = process_tree(command.pid)
        usage.cpu_by_process.update({(each.pid, each.started): each.cpu_seconds for each in tree})
        if time.monotonic() >= memory_due:
            before = time.process_time()
            usage.peak_bytes = max(usage.peak_bytes, sum(memory_bytes(each.pid) for each in tree))
            memory_due = time.monotonic() + (time.process_time() - before) / MEMORY_SAMPLING_SHARE
        time.sleep(SAMPLE_SECONDS)
    usage.wall_seconds = time.monotonic() - start
    return usage


def job_command(sizes: dict[str, int], ranks: int) -> list[str]:
    devices = min(ranks, DEVICES_PER_NODE)
    return [
        *(sys.executable, "-m", "torch.distributed.run"),
        *(f"--nnodes={ranks // devices}", f"--nproc-per-node={devices}"),
        str(HERE / "megatron_job.py"),
        *(f"--{name}={size}" for name, size in sizes.items() if name != "data"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ppc", default="ppc", help="default: the one on the path")
    parser.add_argument("--timeout", type=int, default=4 * 3600, help="in seconds")
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default: {size}")
    arguments = parser.parse_args()
    sizes = {name: getattr(arguments, name) for name in SIZES}
    ranks = arguments.tensor * arguments.pipeline * arguments.data
    if ranks > DEVICES_PER_NODE and ranks % DEVICES_PER_NODE:
        parser.error(f"{ranks} ranks do not fill nodes of {DEVICES_PER_NODE} devices")

    words = [arguments.ppc, "dry-run", "--format", "json", "--timeout", str(arguments.timeout)]
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen([*words, "--", *job_command(sizes, ranks)], stdout=output) as command:
            usage = watch(command)
        output.seek(0)
        text = output.read().decode()
    if command.returncode != 0:
        print(f"{text}\nppc exited with {command.returncode}", file=sys.stderr)
        return 1

    report = json.loads(text)
    cpu_seconds = usage.cpu_seconds() / ranks / report["passes"]
    megabytes = usage.peak_bytes / ranks / 1e6
    print(
        "| Ranks | Tensor, pipeline, data | Microbatches | Passes "
        f"| CPU for each rank and pass | Memory for each rank | Wall time |\n{'|---' * 7}|\n"
        f"| {ranks} | {arguments.tensor}, {arguments.pipeline}, {arguments.data} "
        f"| {arguments.microbatches} | {report['passes']} "
        f"| {cpu_seconds:.1f} s | {megabytes:.0f} MB | {usage.wall_seconds:.0f} s |"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
