"""Measures the split backward pass beside a whole one, and beside PyTorch's split."""

import argparse
import ctypes
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

MIB = 2**20
ops = torch.ops.ppc_split

# Runs the first half, given the module, its input, its output and that output's gradient.
# Returns the second half.
Method = Callable[[nn.Module, Tensor, Tensor, Tensor], Callable[[], object]]


@dataclass(frozen=True)
class Case:
    name: str
    module: nn.Module
    shape: tuple[int, ...]
    turns: int

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        x = torch.randn(self.shape, requires_grad=True)
        return x, self.module(x), torch.randn(self.shape)


def whole(_: nn.Module, x: Tensor, y: Tensor, gradient: Tensor) -> Callable[[], object]:
    ops.backward_whole([y], [gradient], [x])
    return lambda: None


def ppc_split(_: nn.Module, x: Tensor, y: Tensor, gradient: Tensor) -> Callable[[], object]:
    ops.backward_input([y], [gradient], [x])
    second_half: Callable[[], object] = ops.backward_weight
    return second_half


def torch_split(module: nn.Module, x: Tensor, y: Tensor, gradient: Tensor) -> Callable[[], object]:
    _, groups = stage_backward_input([y], [gradient], [x], module.parameters())
    return lambda: stage_backward_weight(module.parameters(), groups)


METHODS: dict[str, Method] = {"whole": whole, "ppc": ppc_split, "PyTorch": torch_split}


def cases() -> list[Case]:
    def block(width: int) -> nn.Module:
        return nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )

    tiny = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.ReLU())))
    return [
        Case("Block of width 512, 2 x 128 tokens", block(512), (2, 128, 512), 21),
        Case("Block of width 512, 2 x 512 tokens", block(512), (2, 512, 512), 7),
        Case("Block of width 1024, 1 x 256 tokens", block(1024), (1, 256, 1024), 7),
        Case("Four `Linear(16, 16)` + ReLU, 4 rows", tiny, (4, 16), 501),
    ]


def time_halves(case: Case, method: Method) -> tuple[float, float]:
    x, y, gradient = case.forward()
    start = time.perf_counter()
    second_half = method(case.module, x, y, gradient)
    middle = time.perf_counter()
    second_half()
    return middle - start, time.perf_counter() - middle


def report_time(case: Case, turns: int) -> None:
    """The methods take turns, so that a change in the machine's speed meets them all."""
    rounds = [
        {name: time_halves(case, method) for name, method in METHODS.items()}
        for _ in range(1 + turns)
    ]
    del rounds[0]  # It allocates the gradients.
    parts = ("whole", 0), ("ppc", 0), ("ppc", 1)
    times = (statistics.median(r[name][half] for r in rounds) * 1e3 for name, half in parts)
    ratios = (
        statistics.median(sum(r[name]) / sum(r["whole"]) for r in rounds)
        for name in ("ppc", "PyTorch")
    )
    cells = [*(f"{each:.3g} ms" for each in times), *(f"{each:.2f}" for each in ratios)]
    print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


def mebibytes(case: Case, method: Method) -> list[str]:
    """After the forward, between the halves, and at the peak of the first half."""
    base, _ = ops.memory()
    x, y, gradient = case.forward()
    after_forward, _ = ops.memory()
    second_half = method(case.module, x, y, gradient)
    del x, y, gradient
    between, peak = ops.memory()
    second_half()
    return [f"{(size - base) / MIB:.1f}" for size in (after_forward, between, peak)]


def report_memory(case: Case) -> None:
    unsplit, ours, theirs = (mebibytes(case, method) for method in METHODS.values())
    halves = " | ".join(f"{ours[i]} ({theirs[i]})" for i in (1, 2))
    print(f"| {case.name} | {ours[0]} | {halves} | {unsplit[2]} |")


def keep_freed_memory() -> None:
    """As a GPU's allocator does. Otherwise page faults, which fall by chance, decide the ratios."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    build = os.environ.get("PPC_BUILD_DIR", Path(__file__).parents[3] / "build")
    parser.add_argument("--build", type=Path, default=build)
    parser.add_argument("--turns", type=int, choices=range(1, 10_000), metavar="N")
    arguments = parser.parse_args()
    bridge = arguments.build / "lib" / "libppc_split_bridge.so"
    if not bridge.exists():
        parser.error(f"{bridge} is missing; run `tools/dev build ppc_split_bridge`")
    torch.ops.load_library(bridge)
    torch.set_num_threads(1)
    keep_freed_memory()

    all_cases = cases()
    print(
        "| Case | Whole pass | First half | Second half | Both over whole | PyTorch's over whole |"
    )
    print("|---" * 6 + "|")
    for case in all_cases:
        report_time(case, arguments.turns or case.turns)
    print(
        "\n| Case, in MiB | After forward | Between the halves (PyTorch) "
        "| Peak of the first half (PyTorch) | Peak of a whole pass |"
    )
    print("|---" * 5 + "|")
    for case in all_cases[:-1]:
        report_memory(case)


if __name__ == "__main__":
    main()
