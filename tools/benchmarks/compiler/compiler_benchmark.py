"""Measures the compiler, the verifier and the search: the tables of docs/benchmarks.md."""

import argparse
import csv
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MODELS = HERE.parents[2] / "samples" / "models"
TITLES = {
    "gpt3-175b": "GPT-3 175B",
    "bloom-176b": "BLOOM-176B",
    "megatron-1t": "Megatron 1T",
    "llama3-405b": "Llama 3 405B",
    "heavy-head": "Heavy output head",
    "deepseek-v3": "DeepSeek-V3",
}
PUBLISHED = ["gpt3-175b", "bloom-176b", "megatron-1t", "llama3-405b"]
HIDDEN = '{ dtype: F32 shape: ["b", "8"] requires_grad: true }'


@dataclass
class Run:
    seconds: float
    megabytes: float
    report: Any


def measure(*command: object) -> Run:
    start = time.perf_counter()
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command} failed: {output.decode()}")
    return Run(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, json.loads(output))


def ppc(*words: object, repeats: int = 1) -> Run:
    runs = [measure("ppc", *words, "--format", "json") for _ in range(repeats)]
    return sorted(runs, key=lambda run: run.seconds)[repeats // 2]


def write(text: str) -> Path:
    Path("model.txtpb").write_text(text)
    return Path("model.txtpb")


def chain(costs: list[str], ranks: int, microbatches: int, rest: str, latency: str = "0") -> Path:
    layers = [
        f"layers {{ {f'inputs {HIDDEN}' if i else ''} {cost} "
        f"outputs {HIDDEN if i + 1 < len(costs) else '{ dtype: F32 requires_grad: true }'} }}\n"
        for i, cost in enumerate(costs)
    ]
    cluster = f"nodes: 1 devices_per_node: {ranks} pipeline: {ranks} latency_us: {latency}"
    batch = f"micro: 1 accumulation: {microbatches}"
    return write(f"{''.join(layers)} cluster {{ {cluster} }} batch {{ {batch} }} {rest}")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def interleaved(microbatches: int) -> Path:
    rest = "schedule { kind: INTERLEAVED } partition { stages_per_rank: 4 }"
    return chain([""] * 256, 64, microbatches, rest)


def speed() -> None:
    def report(name: str, run: Run) -> None:
        row(name, f"{run.seconds:.3f} s", f"{run.megabytes:.0f} MB")

    heading("Job", "Time", "Memory")
    for name in PUBLISHED:
        run = ppc("compile", MODELS / f"{name}.txtpb", repeats=5)
        report(f"Compile and verify {TITLES[name]}", run)
    for microbatches in (5120, 512):
        run = ppc("compile", interleaved(microbatches), repeats=3)
        size = f"{microbatches:,} microbatches: {run.report['operations']:,} operations"
        report(f"Compile and verify {size}", run)
    report("Verify that last plan from its file", ppc("verify", "plan.pb", repeats=3))
    ppc("compile", MODELS.parent / "failures" / "eval-broadcast.fixed.txtpb")
    report("Verify a small plan that needs Z3", ppc("verify", "plan.pb", repeats=21))


def peer(microbatches: int) -> None:
    ours = ppc("compile", interleaved(microbatches), repeats=11).seconds
    theirs = measure(sys.executable, HERE / "time_torch_schedule.py", 64, 4, microbatches).report
    heading(
        "ppc compiles and verifies", "PyTorch builds and simulates", "PyTorch's time over ppc's"
    )
    row(f"{ours:.2f} s", f"{theirs:.0f} s", f"{theirs / ours:.0f}")


def solve(problem: dict[str, str]) -> Run:
    ranks = int(problem["ranks"])
    stages = ranks * (2 if problem["placement"] == "V" else 1)
    names = ("forward", "input", "weight", "held", "held_for_weight")
    columns = [(problem[name].split(",") * stages)[:stages] for name in names]
    costs = [
        f"cost {{ forward_us: {forward} backward_input_us: {inputs} backward_weight_us: {weights} "
        f"activation_bytes: {held} weight_grad_bytes: {kept} }}"
        for forward, inputs, weights, held, kept in zip(*columns, strict=True)
    ]
    rest = (
        f"schedule {{ kind: AUTO activation_limit_bytes: {problem['limit']} }} "
        f"partition {{ placement: {problem['placement']} }}"
    )
    return ppc(
        "compile", chain(costs, ranks, int(problem["microbatches"]), rest, problem["transfer"])
    )


def zero_bubble() -> None:
    lines = (HERE / "zero_bubble_results.tsv").read_text().splitlines()
    problems = list(csv.DictReader((line for line in lines if line[0] != "#"), delimiter="\t"))
    runs = [(problem, solve(problem)) for problem in problems]
    counts = "Problems", "Faster", "Slower", "At the lower bound"
    heading("Placement", *counts, "Geometric mean ratio", "Median and longest time")
    for title, placement in (("Linear", "LOOPED"), ("V", "V"), ("All", "")):
        chosen = [(problem, run) for problem, run in runs if placement in problem["placement"]]
        ratios = [run.report["search"]["step_time_us"] / int(p["step_time"]) for p, run in chosen]
        seconds = [run.seconds for _, run in chosen]
        row(
            title,
            len(chosen),
            sum(ratio < 1 for ratio in ratios),
            sum(ratio > 1 for ratio in ratios),
            sum(run.report["search"]["optimal"] for _, run in chosen),
            f"{math.prod(ratios) ** (1 / len(ratios)):.4f}",
            f"{statistics.median(seconds):.2f} s, {max(seconds):.2f} s",
        )


def auto() -> None:
    times = "1F1B", "Best named schedule that fits", "`AUTO` (stages on a rank)"
    heading("Model", "Memory", *times, "Over 1F1B", "Over the best named")
    for name in [*PUBLISHED, "heavy-head"]:
        text = (MODELS / f"{name}.txtpb").read_text()
        plain = re.sub(r"^(partition|schedule) .*", "", text, flags=re.MULTILINE)
        baseline = ppc("simulate", write(plain)).report
        limited = text.replace("cluster { ", f"cluster {{ memory_bytes: {baseline['peak_bytes']} ")
        *named, best = ppc("simulate", write(limited), "--compare").report["schedules"]
        rival = min((each for each in named if each["fits"]), key=lambda each: each["step_time_us"])
        row(
            TITLES[name],
            f"{baseline['peak_bytes'] / 2**30:.1f} GiB",
            f"{baseline['step_time_us'] / 1e6:.3f} s",
            f"{rival['step_time_us'] / 1e6:.3f} s, `{rival['schedule']}`",
            f"{best['step_time_us'] / 1e6:.3f} s ({best['stages_per_rank']})",
            f"{best['step_time_us'] / baseline['step_time_us']:.3f}",
            f"{best['step_time_us'] / rival['step_time_us']:.3f}",
        )


def tune() -> None:
    heading("Model", "Devices", "Batch", "`--for ppc`", "`--for megatron`")
    for name, nodes, batch, length in (
        ("llama3-405b", 2048, 2048, 8192),
        ("deepseek-v3", 256, 15360, 4096),
    ):
        config = MODELS.parent / "tune" / f"{name}.json"
        cluster = ("--nodes", nodes, "--devices-per-node", 8, "--device", "h100")
        job = ("--hf-config", config, *cluster, "--global-batch", batch, "--seq-len", length)
        runs = [ppc("tune", *job, "--for", each, repeats=3) for each in ("ppc", "megatron")]
        costs = (f"{run.seconds:.2f} s, {run.megabytes:.0f} MB" for run in runs)
        row(TITLES[name], f"{nodes * 8:,}", f"{batch:,} x {length:,} tokens", *costs)


def main() -> None:
    tables: dict[str, Callable[[], None]] = {
        "speed": speed,
        "peer": lambda: peer(arguments.microbatches),
        "zero-bubble": zero_bubble,
        "auto": auto,
        "tune": tune,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--microbatches", type=int, default=512, help="for `peer`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in arguments.tables:
            tables[name]()


if __name__ == "__main__":
    main()
