"""What a layer costs: counted from its operations, or interpolated between measurements."""

import bisect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from typing import Any, Protocol

import sympy
import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ppc._expressions import Expr, Point, evaluate, product


@dataclass(frozen=True)
class Cost:
    """Of one layer for one microbatch, as in a model file."""

    forward_us: float
    backward_input_us: float
    backward_weight_us: float
    activation_bytes: int
    weight_grad_bytes: int
    parameter_bytes: int


class CostModel(Protocol):
    def at(self, point: Point) -> Cost:
        """Its `parameter_bytes` are only the copies that autocast makes."""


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
    saved_bytes: Expr = 0
    weight_grad_bytes: Expr = 0
    cast_bytes: Expr = 0

    def map(self, change: Callable[[Expr], Expr]) -> "Usage":
        return Usage(*(change(getattr(self, each.name)) for each in fields(self)))

    def estimate(self, device: torch.device) -> Cost:
        rates = _CPU_CORE if device.type == "cpu" else _GPU
        rest = self.moved_bytes / rates.bytes + self.operations / rates.operations
        return Cost(
            self.forward_flops / rates.flops + rest,
            self.input_flops / rates.flops + 1.5 * rest,
            self.weight_flops / rates.flops,
            max(self.saved_bytes, self.weight_grad_bytes),
            self.weight_grad_bytes,
            self.cast_bytes,
        )


@dataclass(frozen=True)
class EstimatedCost:
    paths: tuple[tuple[Expr, Usage], ...]  # with the condition of each; the first is the usual one
    device: torch.device

    def at(self, point: Point) -> Cost:
        usages = (usage for condition, usage in self.paths if evaluate(condition, point))
        usage = next(usages, self.paths[0][1])
        return usage.map(lambda each: evaluate(each, point)).estimate(self.device)


@dataclass(frozen=True)
class MeasuredCost:
    by_rows: dict[int, Cost]

    def at(self, point: Point) -> Cost:
        rows, measured = point["b"], sorted(self.by_rows)
        above = bisect.bisect_left(measured, rows)
        if above == len(measured):
            shares = {measured[-1]: rows / measured[-1]}
        elif above == 0:
            shares = {measured[0]: 1.0}
        else:
            low, high = measured[above - 1 : above + 1]
            shares = {low: (high - rows) / (high - low), high: (rows - low) / (high - low)}
        terms = [[share * x for x in astuple(self.by_rows[at])] for at, share in shares.items()]
        forward, inputs, weights, saved, kept, _ = map(sum, zip(*terms, strict=True))
        casts = self.by_rows[measured[0]].parameter_bytes
        return Cost(forward, inputs, weights, math.ceil(saved), math.ceil(kept), casts)


def size_expression(size: Any) -> Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _bytes_of(tensor: torch.Tensor) -> Expr:
    return product(tuple(map(size_expression, tensor.shape))) * tensor.element_size()


def _storage_of(tensor: torch.Tensor) -> int:
    dense = tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if dense else id(tensor)


def _flops(operation: Any, arguments: Any, keywords: Any, result: Any) -> Expr | None:
    if operation is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
        query, key = (tuple(map(size_expression, each.shape)) for each in arguments[:2])
        return 4 * product(query) * key[-2]
    formula = flop_counter.flop_registry.get(operation)
    return formula and size_expression(formula(*arguments, **keywords, out_val=result))


class Meter(TorchDispatchMode):
    """Counts the work and memory of one forward pass, on real or fake tensors."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self._own = {_storage_of(each) for each in weights}
        self._from_weights = set(self._own)  # with their casts and transposes
        self._alive: list[torch.Tensor] = []  # so that no storage's address is used twice
        self._saved: dict[int, Expr] = {}
        self._for_weights: dict[int, Expr] = {}
        self._totals: dict[str, list[Expr]] = {each.name: [] for each in fields(Usage)}

    @contextmanager
    def counting(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self.hold, lambda tensor: tensor), self:
            yield

    def hold(self, tensor: torch.Tensor) -> torch.Tensor:
        """Counts a tensor that lives until the backward pass."""
        storage = _storage_of(tensor)
        if storage not in self._own and tensor.layout == torch.strided:
            self._saved[storage] = size_expression(tensor.untyped_storage().nbytes())
        self._alive.append(tensor)
        return tensor.detach()

    def usage(self) -> Usage:
        totals = dict(self._totals)
        totals["saved_bytes"] = list(self._saved.values())
        totals["weight_grad_bytes"] = list(self._for_weights.values())
        return Usage(**{name: sympy.Add(*terms) for name, terms in totals.items()})

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        result = operation(*arguments, **keywords)
        inputs, outputs = tensors_in((arguments, keywords)), tensors_in(result)
        if operation.is_view or not outputs:
            return result
        self._alive += inputs + outputs
        self._totals["operations"].append(sympy.Integer(1))
        if operation is torch.ops.aten._to_copy.default and self._is_trained(inputs[0]):
            return self._count_cast(result)
        flops = _flops(operation.overloadpacket, arguments, keywords, result)
        if flops is None:
            self._count_other(inputs, outputs)
        else:
            self._count_product(flops, inputs, outputs[0])
        return result

    def _is_trained(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad and _storage_of(tensor) in self._from_weights

    def _count_cast(self, copy: torch.Tensor) -> torch.Tensor:
        self._from_weights.add(_storage_of(copy))
        if torch.is_autocast_enabled(copy.device.type):  # Then all microbatches share the copy.
            self._own.add(_storage_of(copy))
            self._totals["cast_bytes"].append(_bytes_of(copy))
        return copy

    def _count_other(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        activations = [each for each in inputs if _storage_of(each) not in self._from_weights]
        self._totals["moved_bytes"] += map(_bytes_of, activations + outputs)
        trained = [each for each in inputs if self._is_trained(each)]
        # A lookup's gradient waits whole for the second half. Of other operations with a weight,
        # only the weight's gradient does.
        waiting = trained if any(each.requires_grad for each in activations) else outputs
        if trained:
            self._for_weights.update({_storage_of(each): _bytes_of(each) for each in waiting})

    def _count_product(self, flops: Expr, inputs: list[torch.Tensor], output: torch.Tensor) -> None:
        activations = [each for each in inputs if _storage_of(each) not in self._from_weights]
        self._totals["forward_flops"].append(flops)
        factors = min(2, sum(each.requires_grad for each in activations))
        self._totals["input_flops"].append(factors * flops)
        if any(map(self._is_trained, inputs)):
            self._totals["weight_flops"].append(flops)
            for tensor in (*activations, output):
                self._for_weights[_storage_of(tensor)] = _bytes_of(tensor)
