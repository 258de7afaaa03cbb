"""Checks that a captured model, or a list of layers, is what a plan was proved for.

Both sides are in the JSON form of a model file, which leaves out what is zero or false, and writes
64-bit numbers as strings.
"""

import re
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

from ppc._base.errors import Error, bad_input
from ppc._base.layers import Layer
from ppc._model.captured import Weights
from ppc._model.model import Model, check_padding

Part = dict[str, Any]
_REMEDY = "compile this model, or pass the one that the plan was compiled from"
_HELD_BY_A_PASS = re.compile(r"memory\.(forward|backward\w*)\.bytes\w*")


def copies(declared: Part) -> list[Part]:
    """The layers, counting repeats."""
    return [layer for layer in declared["layers"] for _ in range(max(1, layer.get("repeat", 1)))]


def check_layers(declared: Part, layers: list[Layer]) -> None:
    """The caller has compared their numbers."""
    for planned, layer in zip(copies(declared), layers, strict=True):
        weights = Weights.of(layer)
        for difference in _weight_differences(declared, planned, weights):
            raise _other_layer(layer, difference)
        check_padding(declared, layer.name, weights)


def check_costs(declared: Part, model: Model, layers: list[Layer]) -> None:
    ours = _document_like(declared, model)["layers"]
    for planned, own, layer in zip(copies(declared), ours, layers, strict=True):
        for difference in _cost_differences(planned, own):
            raise _other_layer(layer, difference)


def _other_layer(layer: Layer, difference: str) -> Error:
    return bad_input(
        f"{layer.title} is not the plan's: {difference}",
        "pass the layers that were captured, or capture and compile these",
        layer.location,
    )


def _document_like(declared: Part, model: Model) -> Part:
    settings = {name: int(size) for name, size in declared["batch"].items() if "micro" in name}
    cluster = declared["cluster"]
    settings |= {
        x: cluster[x] for x in ("data", "tensor", "expert", "zero", "shard") if x in cluster
    }
    return model._document({**settings, "optimizer_states": _optimizer_states(declared)})


def _optimizer_states(declared: Part) -> float:
    return float(declared.get("capture", {}).get("optimizer_states", 0))


def check_model(declared: Part, model: Model, path: str, can_meet: Callable[[str], bool]) -> None:
    """Sizes are compared by `can_meet`, for the microbatches that the plan was proved for."""

    def refusal(difference: str) -> Error:
        return bad_input(f"{path} is the plan of another model: {difference}", _REMEDY)

    planned = copies(declared)
    if len(planned) != len(model.layers):
        raise refusal(f"it has {len(planned)} layers, and this one has {len(model.layers)}")
    ours = _document_like(declared, model)
    for what, read in _WHOLE.items():
        if read(declared) != read(ours) and ("capture" in declared or what not in _CAPTURE):
            raise refusal(f"it has {what} {read(declared)}, and this one has {what} {read(ours)}")
    for assumption in (each for each in model.assumptions if can_meet(f"!({each})")):
        raise refusal(f"the assumptions of this one include {assumption}, and the plan's do not")
    for theirs, own, layer in zip(planned, ours["layers"], model.layers, strict=True):
        differences = (
            *_type_differences(theirs, own, can_meet),
            *_weight_differences(declared, theirs, layer.weights),
            *_cost_differences(theirs, own),
        )
        if differences:
            raise refusal(f"in layer `{layer.name}`, {differences[0]}")


def _types(tensors: list[Part]) -> str:
    texts = (
        f"{each['dtype'].lower()}[{', '.join(each.get('shape', ()))}]"
        + (" with a gradient" if each.get("requires_grad") else "")
        for each in tensors
    )
    return f"({', '.join(texts)})"


def _ties(model: Part) -> list[tuple[list[int], str]]:
    names = [layer.get("name") for layer in copies(model)]
    return sorted(
        ([i for i, name in enumerate(names) if name in tie["layers"]], _types([tie["parameter"]]))
        for tie in model.get("ties", ())
    )


_CAPTURE: dict[str, Any] = {
    "the device": lambda model: model.get("capture", {}).get("device"),
    "autocast": lambda model: model.get("capture", {}).get("autocast", "none").lower(),
}
_WHOLE: dict[str, Any] = {
    **_CAPTURE,
    "the dimensions": lambda model: sorted(
        f"{each['name']} = {each.get('min', 0)}..{each.get('max', 0)}"
        + (f", typically {each['typical']}" if "typical" in each else "")
        for each in model.get("symbols", ())
    ),
    "the data": lambda model: {each["name"]: _types([each]) for each in model.get("data", ())},
    "the ties": _ties,
}


def _type_differences(planned: Part, own: Part, can_meet: Callable[[str], bool]) -> Iterator[str]:
    for limit in (each["condition"] for each in own["limits"]):
        if can_meet(f"!({limit})"):
            yield f"the sizes are limited to {limit}, but the plan has others"
    calls = [
        [(x.get("kind", "ALL_REDUCE"), x.get("group")) for x in each.get("collectives", ())]
        for each in (own, planned)
    ]
    if calls[0] != calls[1]:
        yield f"the collectives are {calls[0]}, but the plan has {calls[1]}"
    for side in ("inputs", "outputs"):
        theirs, ours = planned.get(side, []), own[side]
        if len(theirs) != len(ours) or any(map(_differ, theirs, ours, repeat(can_meet))):
            yield f"the {side} are {_types(ours)}, but the plan has {_types(theirs)}"


def _differ(x: Part, y: Part, can_meet: Callable[[str], bool]) -> bool:
    kinds = [(e["dtype"], bool(e.get("requires_grad")), len(e.get("shape", ()))) for e in (x, y)]
    sizes = zip(x.get("shape", ()), y.get("shape", ()), strict=True)
    return kinds[0] != kinds[1] or any(a != b and can_meet(f"({a}) != ({b})") for a, b in sizes)


def _weight_differences(declared: Part, planned: Part, weights: Weights) -> Iterator[str]:
    """Parameters may have been frozen since, which only saves memory."""
    room = int(planned.get("cost", {}).get("parameter_bytes", 0))
    if "module" not in planned:
        needed = weights.parameter_bytes + weights.trainable_bytes
        if 0 < room < needed:
            yield f"its parameters and gradients take {needed:,} bytes, but the plan has {room:,}"
        return
    total, trainable = (
        int(planned["module"].get(n, 0)) for n in ("weight_bytes", "trainable_bytes")
    )
    if weights.parameter_bytes != total:
        yield f"its parameters take {weights.parameter_bytes:,} bytes, but the plan has {total:,}"
    elif weights.trainable_bytes > trainable:
        yield f"it trains {weights.trainable_bytes:,} bytes, but the plan has {trainable:,}"
    # A buffer may have grown since, within the room for what the layer stores.
    spare = room - total - weights.trainable_bytes * (1 + _optimizer_states(declared))
    if weights.buffer_bytes > spare and "memory" in planned["cost"]:
        yield f"its buffers take {weights.buffer_bytes:,} bytes, but the plan has {int(spare):,}"


def _cost_differences(planned: Part, own: Part) -> Iterator[str]:
    """A plan may have more bytes than are needed. No proof depends on its times."""
    spared = "module" in planned and not planned["module"].get("writes_input")
    if spared and own["module"]["writes_input"]:
        yield "it writes to its input, but the plan's does not"
    theirs = planned.get("cost", {})
    # Traffic only takes time, and so does state where nothing is sharded.
    for_time = ("traffic", *(x for x in ("state", "expert_state") if not theirs.get(x)))
    ours = {name: each for name, each in own["cost"].items() if name not in for_time}
    if "memory" not in theirs:
        return  # Such a plan proves no peak.
    if "memory" not in ours:
        yield "the plan has its memory, but that could not be traced here"
    allowed = dict(_sizes(theirs))
    # Freezing a weight can move work to another pass. One pass runs at a time, so it can have the
    # room of the gradient that is no longer stored.
    freed = max(0, int(theirs.get("parameter_bytes", 0)) - int(ours.get("parameter_bytes", 0)))
    for name, needed in _sizes(ours):
        if name == "memory.replay_bytes" and not planned.get("recompute"):
            continue
        if needed > allowed.get(name, 0) + (freed if _HELD_BY_A_PASS.fullmatch(name) else 0):
            yield f"{name} is {needed:,}, but the plan has {allowed.get(name, 0):,}"


def _sizes(part: Any, path: str = "") -> Iterator[tuple[str, int]]:
    for name, value in part.items() if isinstance(part, dict) else enumerate(part):
        if isinstance(value, dict | list):
            yield from _sizes(value, f"{path}{name}.")
        elif "bytes" in str(name):
            yield f"{path}{name}", int(value)
