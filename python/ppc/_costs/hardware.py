"""The device that will train: its speeds, its memory and its links."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ppc._base import core

_GIBIBYTE = 1 << 30
_PCIE = "l40s"  # the known device whose neighbours are reached over PCIe
# By compute capability: the known device of that generation, and its multiprocessors.
_GENERATIONS = {
    (0, 0): ("v100-32gb", 80),
    (8, 0): ("a100-80gb", 108),
    (8, 6): (_PCIE, 142),
    (9, 0): ("h100", 132),
    (10, 0): ("b200", 148),
    (11, 0): (_PCIE, 142),
}
_AMD = ("mi300x", 304)
_HALF_PER_PLAIN_SINGLE = 16  # how much faster 16-bit products are than f32 ones without TF32
_SHARE_OF_MEMORY_SPEED = 0.9
_CPU_NETWORK_GBPS = 10


@dataclass(frozen=True)
class Speeds:
    """Rates are per microsecond."""

    flops: float
    bytes: float
    operation_us: float  # what each operation takes, whatever its size
    product_us: float  # and each product besides, to fill the device and drain it again
    issue_us: float  # what the host takes for an operation, while the device works


@dataclass(frozen=True)
class Hardware:
    name: str
    half: Speeds  # where the products are in 16 bits
    single: Speeds
    total_bytes: int = 0  # 0 for a CPU, whose memory is not ours to share out
    links_like: str | None = None  # a known device

    @property
    def usable_bytes(self) -> int:
        """Beside the CUDA context, NCCL's buffers and fragmentation. A small GPU keeps half."""
        return max(core.usable_bytes(self.total_bytes / _GIBIBYTE), self.total_bytes // 2)

    def links(self, devices_per_node: int, internode_gbps: float) -> dict[str, Any]:
        """As `Cluster.network` of a model file."""
        if self.links_like:
            return _known(self.links_like).links(devices_per_node, internode_gbps)
        rate = (internode_gbps or _CPU_NETWORK_GBPS) * 1e9 / 8
        return {
            "within_node": {"latency_us": 50, "bytes_per_second": 2e9},
            "between_nodes": {"latency_us": 100, "bytes_per_second": rate},
        }


_CORE = Speeds(flops=6e4, bytes=1e4, operation_us=5, product_us=0, issue_us=0)


def of_device(device: torch.device) -> Hardware:
    if device.type == "cpu":
        return Hardware("cpu", _CORE, _CORE)
    properties = torch.cuda.get_device_properties(device)
    words = set(re.split(r"[^a-z0-9]+", properties.name.lower()))
    family = [each for each in core.devices() if each.name.partition("-")[0] in words]
    if not family:
        return _unknown_gpu(properties)
    known = min(family, key=lambda x: abs(x.memory_gib * _GIBIBYTE - properties.total_memory))
    speeds = _speeds(known, 1, known.memory_bytes_per_second)
    links = _PCIE if words & {"pcie", "nvl"} else known.name
    return Hardware(known.name, *speeds, properties.total_memory, links)


def weakest(of_ranks: Sequence[Hardware]) -> Hardware:
    """The slowest sets the pace, and the smallest the limit."""
    slowest = min(of_ranks, key=lambda each: each.half.flops)
    return replace(slowest, total_bytes=min(each.total_bytes for each in of_ranks))


def _known(name: str) -> core.Device:
    return next(each for each in core.devices() if each.name == name)


def _unknown_gpu(properties: Any) -> Hardware:
    """As fast as its generation's known device, for each multiprocessor."""
    generation = max(x for x in _GENERATIONS if x <= (properties.major, properties.minor))
    name, processors = _AMD if torch.version.hip else _GENERATIONS[generation]
    known, scale = _known(name), properties.multi_processor_count / processors
    # The clock is in kilohertz, with two transfers in each cycle, and the width is in bits.
    clock, width = (getattr(properties, x, 0) for x in ("memory_clock_rate", "memory_bus_width"))
    rate = _SHARE_OF_MEMORY_SPEED * 2e3 * clock * width / 8
    speeds = _speeds(known, scale, rate or scale * known.memory_bytes_per_second)
    return Hardware(properties.name, *speeds, properties.total_memory, _PCIE)


def _speeds(known: core.Device, scale: float, bytes_per_second: float) -> tuple[Speeds, Speeds]:
    single = known.single_tflops
    has_tf32 = 4 * single > known.half_tflops
    if has_tf32 and getattr(torch.backends.cuda.matmul, "fp32_precision", None) != "tf32":
        single = known.half_tflops / _HALF_PER_PLAIN_SINGLE

    # The overheads are those of compiler/src/estimate/passes.cc, where a kernel stands for about
    # five of PyTorch's operations.
    def at(tflops: float) -> Speeds:
        flops = tflops * 1e6 * known.share_of_peak * scale
        return Speeds(flops, bytes_per_second / 1e6, operation_us=7, product_us=30, issue_us=20)

    return at(known.half_tflops), at(single)
