"""What a layer costs: counted from its operations, or interpolated between measurements."""

import bisect
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol

import sympy
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

from ppc._base.expressions import Expr, Point, evaluate, product
from ppc._base.operators import by_name, tensors_in, written_by
from ppc._base.reshapes import Reshape, is_reshape, present_shape
from ppc._costs.hardware import Speeds
from ppc._costs.lifetimes import Recorder, Recording
from ppc._costs.lifetimes import size_expression as size_expression
from ppc._costs.memory import Memory, memory_at


@dataclass(frozen=True)
class Cost:
    """Of one layer for one microbatch, as in a model file."""

    forward_us: float
    backward_input_us: float
    backward_weight_us: float
    activation_bytes: int
    weight_grad_bytes: int
    parameter_bytes: int
    memory: Memory | None = None  # None if it could not be traced


class Times(NamedTuple):
    forward_us: float
    backward_input_us: float
    backward_weight_us: float

    def times(self, factor: float) -> "Times":
        return Times(*(each * factor for each in self))


class CostModel(Protocol):
    def at(self, point: Point, speeds: Speeds | None = None, members: int = 1) -> Times:
        """At the speeds of a typical device, if none are given. `members` share the work."""


@dataclass(frozen=True)
class Rates:
    """Of a typical device, per microsecond. They rank layers well, and predict times roughly."""

    flops: float
    bytes: float
    operations: float


_CPU_CORE = Rates(flops=6e4, bytes=1e4, operations=0.2)
_GPU = Rates(flops=3e8, bytes=1.5e6, operations=0.15)


@dataclass(frozen=True)
class Usage:
    forward_flops: Expr = 0
    input_flops: Expr = 0
    weight_flops: Expr = 0
    moved_bytes: Expr = 0  # by operations other than products
    operations: Expr = 0
    products: Expr = 0  # of those
    factor_bytes: Expr = 0  # of the weights that the products read
    recordings: tuple[Recording, ...] = ()  # one for each way that the data may send it

    def map(self, change: Callable[[Expr], Expr]) -> "Usage":
        return replace(self, **{name: change(getattr(self, name)) for name in _COUNTS})

    def either(self, other: "Usage") -> "Usage":
        """The times of the branch that does more work, and the memory of both."""
        longer = self if self.operations > other.operations else other
        return replace(longer, recordings=self.recordings + other.recordings)

    def estimate(self, device: torch.device, members: int) -> Times:
        rates = _CPU_CORE if device.type == "cpu" else _GPU
        rest = self.moved_bytes / rates.bytes + self.operations / rates.operations
        return Times(
            self.forward_flops / rates.flops + rest,
            self.input_flops / rates.flops + 1.5 * rest,
            self.weight_flops / rates.flops,
        ).times(1 / members)

    def timed(self, speeds: Speeds, members: int) -> Times:
        """With what neither fewer rows nor more members save, which makes small parts slow."""
        reading = self.factor_bytes / members / speeds.bytes

        def multiplying(flops: float) -> float:
            busy = max(flops / members / speeds.flops, reading)
            return float(flops and busy + self.products * speeds.product_us)

        # About half of the other work, such as the norms, is done by every member.
        moving = self.moved_bytes * (1 + 1 / members) / 2 / speeds.bytes
        rest = moving + self.operations * speeds.operation_us
        issuing = self.operations * speeds.issue_us
        # Each microbatch adds its gradients to their sums.
        weights = self.weight_flops and multiplying(self.weight_flops) + 3 * reading
        return Times(
            max(multiplying(self.forward_flops) + rest, issuing),
            max(multiplying(self.input_flops) + 1.5 * rest, 1.5 * issuing - weights),
            weights,
        )


_COUNTS = [each.name for each in fields(Usage) if each.name != "recordings"]
_BY_ROW = ("forward_flops", "input_flops", "weight_flops", "moved_bytes")


def optimizer_us(moved_bytes: float, device_type: str, speeds: Speeds | None) -> float:
    """Its step is bound by the speed of the memory."""
    return moved_bytes / (speeds or (_CPU_CORE if device_type == "cpu" else _GPU)).bytes


@dataclass(frozen=True)
class EstimatedCost:
    paths: tuple[tuple[Expr, Usage], ...]  # with the condition of each; the first is the usual one
    device: torch.device

    def at(self, point: Point, speeds: Speeds | None = None, members: int = 1) -> Times:
        usage = self.usage_at(point)
        return usage.timed(speeds, members) if speeds else usage.estimate(self.device, members)

    def usage_at(self, point: Point) -> Usage:
        return self._usage(point).map(lambda each: evaluate(each, point))

    def memory(self, point: Point, reads_inputs: bool, after_product: bool) -> Memory:
        recordings = self._usage(point).recordings
        branches = (memory_at(each, point, reads_inputs, after_product) for each in recordings)
        return functools.reduce(Memory.either, branches)

    @property
    def eval_kinds(self) -> set[str]:
        """The classes of the modules that the layer asks for their mode, and finds in eval mode."""
        recordings = (each for _, usage in self.paths for each in usage.recordings)
        return {kind for each in recordings for kind in each.eval_kinds}

    def _usage(self, point: Point) -> Usage:
        usages = (usage for condition, usage in self.paths if evaluate(condition, point))
        return next(usages, self.paths[0][1])


@dataclass(frozen=True)
class SampledCost:
    """Counted at one number of rows."""

    counted: EstimatedCost
    rows: int

    def at(self, point: Point, speeds: Speeds | None = None, members: int = 1) -> Times:
        share = point["b"] / self.rows
        if speeds is None:
            return self.counted.at({}, None, members).times(share)
        usage = self.counted.usage_at({})
        scaled = {name: getattr(usage, name) * share for name in _BY_ROW}
        return replace(usage, **scaled).timed(speeds, members)


@dataclass(frozen=True)
class MeasuredCost:
    by_rows: dict[int, Times]

    def at(self, point: Point, speeds: Speeds | None = None, members: int = 1) -> Times:
        rows, measured = point["b"], sorted(self.by_rows)
        above = bisect.bisect_left(measured, rows)
        if above == len(measured):
            shares = {measured[-1]: rows / measured[-1]}
        elif above == 0:
            shares = {measured[0]: 1.0}
        else:
            low, high = measured[above - 1 : above + 1]
            shares = {low: (high - rows) / (high - low), high: (rows - low) / (high - low)}
        terms = [[share * x for x in self.by_rows[at]] for at, share in shares.items()]
        return Times(*map(sum, zip(*terms, strict=True))).times(1 / members)


def _bytes_of(tensor: torch.Tensor) -> Expr:
    return product(tuple(map(size_expression, tensor.shape))) * tensor.element_size()


def _storage_of(tensor: torch.Tensor) -> object:
    dense = tensor.layout == torch.strided
    return StorageWeakRef(tensor.untyped_storage()) if dense else id(tensor)


def _flops(operation: Any, arguments: Any, keywords: Any, result: Any) -> Expr | None:
    # PyTorch has no formula for the CPU's kernel, and that of 2.11 refuses grouped queries.
    if operation.__name__.startswith("_scaled_dot_product_"):
        query, key, value = (tuple(map(size_expression, each.shape)) for each in arguments[:3])
        return 2 * product(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if operation.__name__ == "_grouped_mm":  # Offsets only divide a factor among the groups.
        first, second = (tuple(map(size_expression, each.shape)) for each in arguments[:2])
        return 2 * product(first if len(second) == 3 else first[-2:]) * second[-1]
    formula = flop_counter.flop_registry.get(operation)
    return formula and size_expression(formula(*arguments, **keywords, out_val=result))


class Meter(TorchDispatchMode):
    """Counts the work of one forward pass on fake tensors, and records its memory."""

    def __init__(self, weights: list[torch.Tensor], parameters: list[torch.Tensor]) -> None:
        super().__init__()
        self._recorder = Recorder(weights)
        self._from_weights = set(map(_storage_of, weights))  # with their casts and transposes
        self._parameters = {_storage_of(each): each.requires_grad for each in parameters}
        self._written: set[bool] = set()
        self._reshapes: set[Reshape] = set()
        self._totals: dict[str, list[Expr]] = {name: [] for name in _COUNTS}

    @contextmanager
    def counting(self, inputs: list[torch.Tensor], target: list[torch.Tensor]) -> Iterator[None]:
        with self._recorder.forward(inputs, target), self, self._recorder.innermost(backward=False):
            yield

    def finish(
        self, outputs: list[torch.Tensor], names: Mapping[Expr, Expr], backward: bool
    ) -> Usage:
        """`names` has our symbols by PyTorch's. The backward pass, if wanted, uses up the graph."""
        counts = {name: sympy.Add(*terms) for name, terms in self._totals.items()}
        recording = self._recorder.finish(outputs, names, backward)
        recording.written, recording.reshapes = self._written, self._reshapes
        return Usage(**counts, recordings=(recording,))

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        result = operation(*arguments, **keywords)
        inputs, outputs = tensors_in((arguments, keywords)), tensors_in(result)
        if operation._schema.is_mutable:
            written = written_by(operation, by_name(operation, arguments, keywords))
            storages = self._parameters.keys() & map(_storage_of, written)
            self._written |= {self._parameters[each] for each in storages}
        if is_reshape(operation):
            self._reshapes.add((present_shape(inputs[0]), present_shape(result)))
        if operation.is_view or not outputs:
            return result
        self._totals["operations"].append(sympy.Integer(1))
        if operation is torch.ops.aten._to_copy.default and self._is_trained(inputs[0]):
            self._from_weights.add(_storage_of(result))
            return result
        activations = [each for each in inputs if _storage_of(each) not in self._from_weights]
        flops = _flops(operation.overloadpacket, arguments, keywords, result)
        if flops is None:
            self._totals["moved_bytes"] += map(_bytes_of, activations + outputs)
            return result
        self._totals["forward_flops"].append(flops)
        self._totals["products"].append(sympy.Integer(1))
        weights = (each for each in inputs if _storage_of(each) in self._from_weights)
        self._totals["factor_bytes"] += map(_bytes_of, weights)
        factors = min(2, sum(each.requires_grad for each in activations))
        self._totals["input_flops"].append(factors * flops)
        if any(map(self._is_trained, inputs)):
            self._totals["weight_flops"].append(flops)
        return result

    def _is_trained(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad and _storage_of(tensor) in self._from_weights
