"""Times each layer on real tensors, one layer at a time, and agrees on it with all ranks."""

import statistics
import time

import torch

from ppc._base.errors import bad_input
from ppc._base.executor import load_executor
from ppc._base.expressions import Domain, Point
from ppc._base.progress import progress
from ppc._base.values import Values, flatten
from ppc._cluster import distributed
from ppc._costs.costs import MeasuredCost, Times
from ppc._fakes.fake_run import Call, concrete_shapes
from ppc._fakes.signature import Signature
from ppc._fakes.stand_ins import standing_in
from ppc._model.data import Data, resized

_LEAST_RUNS = 3
_MOST_RUNS = 25
_ENOUGH_SECONDS = 0.1

Tensors = list[torch.Tensor]


def measure(
    calls: list[Call], signatures: list[Signature], data: Data, domain: Domain
) -> list[MeasuredCost]:
    """The micro size is not known yet, so this takes each power of two up to the example's rows."""
    device = calls[0].device
    tables: list[dict[int, Times]] = [{} for _ in calls]
    with distributed.own_random_state(device), torch.enable_grad():
        for point in _points(data, domain):
            try:
                costs = _measure_all(calls, signatures, data, point)
            except torch.OutOfMemoryError:
                if not tables[0]:
                    raise
                break
            for table, cost in zip(tables, costs, strict=True):
                table[point["b"]] = cost
    by_rank = distributed.gather(tables, device)
    if any(len(each) != len(tables) for each in by_rank):
        raise bad_input("the ranks profiled different models", "pass all the layers on every rank")
    return [_agreed(each) for each in zip(*by_rank, strict=True)]


def _agreed(tables: tuple[dict[int, Times], ...]) -> MeasuredCost:
    """The median times, for the row counts that any rank measured."""
    agreed = {}
    for rows in sorted({rows for table in tables for rows in table}):
        columns = zip(*(each[rows] for each in tables if rows in each), strict=True)
        agreed[rows] = Times(*map(statistics.median, columns))
    return MeasuredCost(agreed)


def _points(data: Data, domain: Domain) -> list[Point]:
    largest = {dim.name: dim.largest for dim in data.dims.values()}
    counts = sorted({data.rows, *(1 << n for n in range(data.rows.bit_length()))})
    points: list[Point] = [{"b": rows, **largest} for rows in counts]
    allowed = [point for point in points if domain.contains(point)]
    return allowed or [{**largest, **(domain.find() or {})}]


def _measure_all(
    calls: list[Call], signatures: list[Signature], data: Data, point: Point
) -> list[Times]:
    def make(values: Values) -> Tensors:
        shapes = zip(values.types, concrete_shapes(values, point), strict=True)
        return [resized(data.tensors[each.name], shape, calls[0].device) for each, shape in shapes]

    values, costs = make(data.x), []
    known: dict[int, Times] = {}
    with progress(f"timing layers on {point['b']} rows", len(calls)) as report:
        for index, call in enumerate(calls):
            report(index, call.layer.title)
            key = id(signatures[index])  # Layers that behave alike have the same one.
            passes_through = index + 1 < len(calls) and calls[index + 1].inputs == call.inputs
            if key not in known or not passes_through:
                cost, values = _measure_layer(call, values, make(call.target))
                known.setdefault(key, cost)
            costs.append(known[key])
    return costs


def _measure_layer(call: Call, values: Tensors, target: Tensors) -> tuple[Times, Tensors]:
    with standing_in(call.containers(), lambda each: _copy_of(each, call.device)):
        result = call.run(_fresh_inputs(call, values)[1], target)
        outputs = [each.detach() for each in flatten(result, "the output")[1]]
        del result
        runs: list[tuple[float, float, float]] = []
        _time_once(call, values, target)  # It also makes each .grad, which later runs add to.
        while len(runs) < _LEAST_RUNS or (
            len(runs) < _MOST_RUNS and sum(map(sum, runs)) < _ENOUGH_SECONDS
        ):
            runs.append(_time_once(call, values, target))
    return Times(*(statistics.median(each) * 1e6 for each in zip(*runs, strict=True))), outputs


def _copy_of(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not weight.is_meta:
        return weight.detach().to(device, copy=True)
    copy = torch.zeros_like(weight, device=device)
    return copy.uniform_(0, 0.02) if copy.is_floating_point() else copy


def _fresh_inputs(call: Call, values: Tensors) -> tuple[Tensors, Tensors]:
    """Leaves, and copies of them that the layer may write to."""
    pairs = zip(values, call.inputs.types, strict=True)
    leaves = [value.detach().requires_grad_(given.requires_grad) for value, given in pairs]
    return leaves, [leaf.clone() for leaf in leaves]


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def _time_once(call: Call, values: Tensors, target: Tensors) -> tuple[float, float, float]:
    leaves, inputs = _fresh_inputs(call, values)
    start = _now(call.device)
    result = call.run(inputs, target)
    forward = _now(call.device) - start
    outputs = [each for each in flatten(result, "the output")[1] if each.requires_grad]
    if not outputs:
        return forward, 0.0, 0.0
    gradients = [torch.ones_like(each) for each in outputs]
    backward_input = load_executor().backward_input
    start = _now(call.device)
    pending = backward_input(outputs, gradients, leaves)
    middle = _now(call.device)
    pending.accumulate()
    return forward, middle - start, _now(call.device) - middle
