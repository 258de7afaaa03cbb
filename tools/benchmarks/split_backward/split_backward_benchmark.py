"""Measures the split backward pass beside a whole one, and beside PyTorch's split.

tools/dev build ppc_split_bridge
tools/dev run python tools/benchmarks/split_backward/split_backward_benchmark.py
"""

import argparse
import ctypes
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
        Case("block 512, 2 x 128 tokens", block(512), (2, 128, 512)),
        Case("block 512, 2 x 512 tokens", block(512), (2, 512, 512)),
        Case("block 1024, 1 x 256 tokens", block(1024), (1, 256, 1024)),
        Case("4 x Linear(16, 16), 4 rows", tiny, (4, 16)),
    ]


def time_halves(case: Case, method: Method) -> tuple[float, float]:
    x, y, gradient = case.forward()
    start = time.perf_counter()
    second_half = method(case.module, x, y, gradient)
    middle = time.perf_counter()
    second_half()
    return middle - start, time.perf_counter() - middle


def report_time(case: Case, seconds: float) -> None:
    """The methods take turns, so that a change in the machine's speed meets them all."""
    rounds: list[dict[str, tuple[float, float]]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < 6 or time.monotonic() < deadline:
        rounds.append({name: time_halves(case, method) for name, method in METHODS.items()})
    del rounds[0]  # It allocates the gradients.
    for name in METHODS:
        first, second = (statistics.median(r[name][half] for r in rounds) for half in (0, 1))
        ratio = statistics.median(sum(r[name]) / sum(r["whole"]) for r in rounds)
        print(f"{case.name:28} {name:8} {first * 1e3:9.3f} {second * 1e3:9.3f} {ratio:9.2f}")


def report_memory(case: Case) -> None:
    for name, method in METHODS.items():
        base, _ = ops.memory()
        x, y, gradient = case.forward()
        after_forward, _ = ops.memory()
        second_half = method(case.module, x, y, gradient)
        del x, y, gradient
        between, peak = ops.memory()
        second_half()
        del second_half
        figures = (f"{(size - base) / MIB:9.2f}" for size in (after_forward, peak, between))
        print(f"{case.name:28} {name:8}", *figures)


def keep_freed_memory() -> None:
    """As a GPU's allocator does. Otherwise page faults, which fall by chance, decide the ratios."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[3] / "build")
    parser.add_argument("--seconds", type=float, default=8, help="time to spend on each case")
    arguments = parser.parse_args()
    bridge = arguments.build / "lib" / "libppc_split_bridge.so"
    if not bridge.exists():
        parser.error(f"{bridge} is missing; run `tools/dev build ppc_split_bridge`")
    torch.ops.load_library(bridge)
    torch.set_num_threads(1)
    keep_freed_memory()

    all_cases = cases()
    print(f"{'Time, ms':37} {'first':>9} {'second':>9} {'/ whole':>9}")
    for case in all_cases:
        report_time(case, arguments.seconds)
    print(f"\n{'Memory beyond the weights, MiB':37} {'forward':>9} {'peak':>9} {'between':>9}")
    for case in all_cases[:-1]:
        report_memory(case)


if __name__ == "__main__":
    main()
