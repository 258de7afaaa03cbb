"""What a model file says of a layer's sharded state and of its collectives."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ppc._base import core
from ppc._base.expressions import Point, evaluate, to_text
from ppc._base.spreading import HELD, Axes, LayerCall
from ppc._base.values import DTYPE_NAMES

_ROW_ALIGNMENT = 8  # elements, as in executor/src/gradients/shard_set.cc
_ANY_COUNT = str(1 << 40)
_FIRST_MEMBER = {
    "tensor": "rank - tp_rank + {}",
    "data": "rank + ({} - dp_rank) * tp",
    "expert": "rank + ({} - ep_rank) * tp",
}


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    is_expert: bool = False
    is_contiguous: bool = True

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Weight":
        held = vars(tensor).get(HELD)
        is_contiguous = tensor.layout == torch.strided and tensor.is_contiguous()
        is_expert = bool(held and held.is_expert)
        return cls(
            tuple(tensor.shape), tensor.dtype, tensor.requires_grad, is_expert, is_contiguous
        )


def states(weights: Iterable[Weight], axes: Axes, copies: float) -> tuple[dict[str, Any], int]:
    """The fields `state` and `expert_state`, and what sharding adds to `parameter_bytes`.

    `copies` is how many the optimizer keeps of each weight that trains.
    """
    fields: dict[str, Counter[str]] = {"state": Counter()} if axes.zero else {}
    added, buffers = 0, set()
    for each in weights:
        name = "expert_state" if each.is_expert else "state"
        if each.is_expert:
            fields.setdefault(name, Counter())
        shards, elements = axes.shards(each.is_expert), math.prod(each.shape)
        if each.trains and not axes.zero:  # The simulator prices the reductions by it.
            whole = {key: int(elements * width) for key, width in _widths(each, copies).items()}
            fields.setdefault(name, Counter()).update(whole)
        if shards == 1 or not elements or not (each.trains or axes.zero == 3):
            continue
        dimension = core.sharded_dimension(tuple(each.shape), shards)
        length = 1 if dimension is None else each.shape[dimension]
        padded = elements // length * -(-length // shards) * shards
        if (name, each.dtype, each.trains) not in buffers:
            buffers.add((name, each.dtype, each.trains))
            padded += _ROW_ALIGNMENT * shards
        size, widths = each.dtype.itemsize, _widths(each, copies)
        fields[name].update({key: int(padded * width) for key, width in widths.items()})
        added += math.ceil((padded - elements) * sum(widths.values()))
        # Below stage 3 a shard lies in its whole weight, unless it would have gaps there.
        if axes.zero < 3 and (dimension or not each.is_contiguous):
            added += padded // shards * size
    return fields, added


def _widths(weight: Weight, copies: float) -> dict[str, float]:
    size = weight.dtype.itemsize
    trained = {"gradient_bytes": max(size, 4), "optimizer_bytes": size * copies}
    return {"weight_bytes": size, **(trained if weight.trains else {})}


def updated_bytes(weights: Iterable[Weight], axes: Axes, copies: float) -> float:
    """What the optimizer reads and writes. The simulator divides it as it does the `states`."""
    own = listed = listed_shares = 0.0
    for each in (each for each in weights if each.trains):
        shards, widths = axes.shards(each.is_expert), _widths(each, copies)
        own += 2 * math.prod(each.shape) * sum(widths.values()) / shards
        if shards > 1:
            listed += math.prod(each.shape) * widths["gradient_bytes"]
            listed_shares += math.prod(each.shape) * widths["gradient_bytes"] / shards
    return own * listed / listed_shares if listed else own


def exchanges(calls: Iterable[LayerCall], point: Point) -> list[dict[str, Any]]:
    """The all-to-alls as traffic. They are traced for the worst routing, but the least of those
    that are alike is what each carries when the routing is even."""
    listed = [each for each in calls if each.kind == "ALL_TO_ALL"]

    def usual_bytes(call: LayerCall) -> int:
        alike = (x.usual_elements for x in listed if (x.group, x.dtype) == (call.group, call.dtype))
        sizes = [int(evaluate(each, point)) for each in alike if each is not None]
        return min(sizes, default=0) * int(call.dtype.itemsize)

    return [
        {
            "kind": each.kind,
            "group": each.group.upper(),
            "when": "BACKWARD_INPUT" if each.backward else "FORWARD",
            "bytes": usual_bytes(each),
        }
        for each in listed
    ]


def collectives(calls: Iterable[LayerCall]) -> list[dict[str, Any]]:
    """Members need to agree only on the number of elements."""
    return [
        {
            "name": each.name,
            "kind": each.kind,
            "group": each.group.upper(),
            "pass": "BACKWARD_INPUT" if each.backward else "FORWARD",
            "tensor": {
                "dtype": DTYPE_NAMES[each.dtype].upper(),
                "shape": [_ANY_COUNT if each.elements is None else to_text(each.elements)],
            },
            "root": "" if each.root is None else _FIRST_MEMBER[each.group].format(each.root),
            "training_only": each.training_only,
        }
        for each in calls
    ]
