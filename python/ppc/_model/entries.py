"""The entries of a model file for layers, tensors and ties."""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from ppc._base.errors import bad_input
from ppc._base.expressions import Point, evaluate, to_text
from ppc._base.spreading import Axes
from ppc._base.values import DTYPE_NAMES, TensorType
from ppc._costs.costs import Cost
from ppc._costs.memory import Member, Memory, Pass
from ppc._model import sharding
from ppc._model.captured import CapturedLayer, Tie, Weights

_SMALL_SUM_BYTES = (25 << 20) // 4  # Below this, the executor puts a gradient in a shared bucket.


def type_bytes(given: TensorType, point: Point) -> int:
    return int(math.prod(evaluate(size, point) for size in given.sizes) * given.dtype.itemsize)


def of_tensors(types: Iterable[TensorType]) -> list[dict[str, Any]]:
    return [
        {
            "name": each.name,
            "dtype": DTYPE_NAMES[each.dtype].upper(),
            "shape": each.shape,
            "requires_grad": each.requires_grad,
        }
        for each in types
    ]


def of_layer(
    layer: CapturedLayer, cost: Cost, recompute: bool, axes: Axes, optimizer_states: float
) -> dict[str, Any]:
    written = {
        x for _, usage in layer.counted.paths for each in usage.recordings for x in each.written
    }
    if (axes.zero and True in written) or (axes.zero == 3 and written):
        raise bad_input(
            f"layer `{layer.name}` writes to one of its parameters, which shards would not keep",
            "make it a buffer, change it between steps, or leave out zero=",
        )
    states, added = sharding.states(layer.weights.each, axes, optimizer_states)
    cost = replace(cost, parameter_bytes=cost.parameter_bytes + added)
    if axes.zero == 3 and cost.memory:  # The executor copies an output that is a view of a weight.
        outputs = (replace(e, bytes=e.bytes or e.type_bytes) for e in cost.memory.outputs)
        pairs = zip(outputs, cost.memory.outputs, strict=True)
        kept = (a if b.view_of_input is b.view_of_output is None else b for a, b in pairs)
        cost = replace(cost, memory=replace(cost.memory, outputs=tuple(kept)))
        assert cost.memory
        saved = cost.memory.own_activation_bytes + cost.memory.shared_activation_bytes
        cost = replace(cost, activation_bytes=saved)
    return {
        "name": layer.name,
        "inputs": of_tensors(layer.inputs),
        "outputs": of_tensors(layer.outputs),
        "reads": layer.reads,
        "cost": {name: round(each, 3) for name, each in vars(cost).items() if name != "memory"}
        | ({"memory": _memory(cost.memory, layer.weights)} if cost.memory else {})
        | states,
        "recompute": recompute,
        "collectives": sharding.collectives(layer.calls),
        "limits": [
            {"condition": to_text(layer.accepts), "reason": each.reason}
            for each in layer.refusals[:1]
        ],
        "module": {
            "weight_bytes": layer.weights.parameter_bytes,
            "trainable_bytes": layer.weights.trainable_bytes,
            "writes_input": layer.writes_input,
            "eval_mode": layer.eval_mode,
        }
        | ({"sampled": True} if layer.sampled else {}),
    }


def _memory(memory: Memory, weights: Weights) -> dict[str, Any]:
    packed = [size for size in weights.halves if 2 * size < _SMALL_SUM_BYTES]
    return {
        "forward": {"bytes": memory.forward.bytes},
        "backward": asdict(memory.backward),
        "backward_input": asdict(memory.backward_input),
        "backward_weight": _without_parts(memory.backward_weight),
        "eval_bytes": memory.eval_bytes,
        "inputs": [{"needed": each.needed.name, "strided": each.strided} for each in memory.inputs],
        "outputs": list(map(_output, memory.outputs)),
        "shared_activation_bytes": memory.shared_activation_bytes,
        "shared_weight_grad_bytes": memory.shared_weight_grad_bytes,
        "opaque": memory.opaque,
        "replay_bytes": memory.replay_bytes,
        "packed_gradients": len(packed),
        "packed_bytes": sum(packed),
    }


def _without_parts(whole: Pass) -> dict[str, int]:
    return {name: each for name, each in asdict(whole).items() if "with" not in name}


def _output(member: Member) -> dict[str, Any]:
    views = {"view_of_input": member.view_of_input, "view_of_output": member.view_of_output}
    storage = {name: each for name, each in views.items() if each is not None}
    return {
        "needed": member.needed.name,
        **(storage or {"bytes": member.bytes}),
        "frees_gradient": member.frees_gradient,
        "strided": member.strided,
    }


def of_tie(tie: Tie, axes: Axes, optimizer_states: float) -> dict[str, Any]:
    size = type_bytes(tie.parameter, {})
    shape = tuple(map(int, tie.parameter.sizes))
    weight = sharding.Weight(shape, tie.parameter.dtype, tie.parameter.requires_grad)
    states, added = sharding.states([weight], axes, optimizer_states)
    widths = max(1, 4 // tie.parameter.dtype.itemsize) + optimizer_states
    return {
        "layers": tie.layers,
        "parameter": of_tensors([tie.parameter])[0],
        "parameter_bytes": size
        + (int(size * widths) if tie.parameter.requires_grad else 0)
        + added,
        **states,
    }
