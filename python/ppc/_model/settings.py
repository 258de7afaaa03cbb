"""How to spread and batch a model: the keywords of `ppc.compile` and `Model.save`."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, get_type_hints

import torch

from ppc._base import core
from ppc._base.errors import bad_input, unknown_name
from ppc._base.spreading import Axes
from ppc._cluster import distributed
from ppc._costs import hardware

LastBatch = Literal["keep", "drop", "pad"]
Auto = Literal["auto"]
_SIZES = ("pipeline", "tensor", "expert", "data", "micro", "accumulation")
_MAY_BE_OPEN = (*_SIZES, "zero", "recompute")


class Settings(TypedDict, total=False):
    """docs/python.md describes each. A setting of None counts as left out."""

    pipeline: int | Auto
    data: int | Auto
    tensor: int | Auto
    expert: int | Auto
    zero: Literal[0, 1, 2, 3] | Auto
    shard: int | Literal["node"]
    world_size: int
    nodes: int
    devices_per_node: int

    micro: int | Auto
    accumulation: int | Auto
    global_batch: int
    samples: int
    last_batch: LastBatch
    sharding: Literal["padded", "exact"]
    eval_micro: int
    eval_samples: int
    eval_last_batch: LastBatch

    schedule: str
    stages_per_rank: int
    placement: Literal["looped", "v"]
    layers_per_stage: Sequence[int]
    recompute: bool | Sequence[int | str] | Auto
    effort: int

    memory_bytes: int
    activation_limit_bytes: int
    optimizer_states: float
    latency_us: float
    bytes_per_second: float
    internode_gbps: float


_TYPES = get_type_hints(Settings)


def checked(settings: Settings) -> dict[str, Any]:
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if name not in _TYPES:
            raise unknown_name("setting", name, list(_TYPES))
        if name in left_open({name: value}):
            continue
        if name == "zero":
            if isinstance(value, bool) or value not in (0, 1, 2, 3):
                raise bad_input(
                    f"zero is {value!r}",
                    "give 1 to shard the optimizer's state, 2 for the gradients too, or 3 for the "
                    'weights too; or "auto"',
                )
            given[name] = int(value)
        elif _TYPES[name] is int or name in _SIZES or (name == "shard" and value != "node"):
            given[name] = _positive(name, value)
        elif _TYPES[name] is float and not (
            isinstance(value, int | float) and 0 <= value < math.inf
        ):
            raise bad_input(f"{name} is {value!r}", "give a finite number that is not negative")
        elif name == "layers_per_stage":
            counts = value if isinstance(value, Sequence) else [None]
            given[name] = [_positive(f"an entry of {name}", each) for each in counts]
        elif name == "schedule" and isinstance(value, str) and value.lower() == "1f1b":
            given[name] = "one_f_one_b"
        elif (choices := _choices(name)) and value not in choices:
            raise unknown_name(name, value, choices)
    return given


def left_open(given: dict[str, Any]) -> set[str]:
    """The settings for ppc to choose, other than the schedule, which the compiler does."""
    return {x for x in _MAY_BE_OPEN if isinstance(given.get(x), str) and given[x] == "auto"}


def _choices(name: str) -> list[str]:
    if name == "schedule":
        return [each.lower() for each in core.schedule_names()]
    return [each for each in getattr(_TYPES[name], "__args__", ()) if isinstance(each, str)]


def _positive(name: str, value: Any) -> int:
    # 80e9 is a natural way to write a size.
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    limit = 1 << (63 if name.endswith(("bytes", "samples")) else 32)
    if isinstance(whole, bool) or not hasattr(whole, "__index__") or not 0 < whole < limit:
        auto = ', or "auto"' if name in _SIZES else ""
        raise bad_input(
            f"{name} is {value!r}", f"give a whole number from 1 to {limit - 1:,}{auto}"
        )
    return operator.index(whole)


def with_cluster(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in `nodes` and `devices_per_node`, from the other settings or the running job."""
    nodes, devices = given.get("nodes"), given.get("devices_per_node")
    world = given.get("world_size") or (nodes and devices and nodes * devices)
    if not world and "data" in given and "pipeline" in given:
        world = distributed.world_size() or given["data"] * _replica_size(given)
    world = world or distributed.world_size()
    if not world:
        raise bad_input(
            "the cluster is not known, and is never guessed",
            "run under torchrun, or pass world_size=, or nodes= and devices_per_node=",
        )
    if not nodes and not devices:
        nodes, devices = distributed.nodes_and_devices(world)
    devices = devices or world // (nodes or 1)
    nodes = nodes or world // devices
    if nodes * devices != world:
        raise bad_input(
            f"{nodes} nodes of {devices} devices do not make a world of {world}",
            "correct nodes, devices_per_node or world_size",
        )
    given = {**given, "nodes": nodes, "devices_per_node": devices}
    if given.get("shard") == "node":
        given["shard"] = math.gcd(max(1, devices // given.get("tensor", 1)), axes_of(given).data)
    return given


def needs_hardware(given: dict[str, Any]) -> bool:
    """Other plans have a typical device's times, and so are the same on any rank."""
    return bool(left_open(given)) or "internode_gbps" in given


def with_hardware(given: dict[str, Any], device_type: str) -> dict[str, Any]:
    """Adds this process's own, under `hardware`, where it is needed and not there yet."""
    if "hardware" in given or not needs_hardware(given):
        return given
    return given | {"hardware": hardware.of_device(torch.device(device_type))}


def _links(given: dict[str, Any]) -> dict[str, Any]:
    if "hardware" not in given:
        return _section(given, "latency_us", "bytes_per_second")
    devices = given["devices_per_node"]
    network = given["hardware"].links(devices, given.get("internode_gbps", 0))
    for name, sharers in (("within_node", 1), ("between_nodes", devices)):
        network[name] |= _section(given, "latency_us")
        if "bytes_per_second" in given:
            network[name]["bytes_per_second"] = given["bytes_per_second"] * sharers
    return {"network": network}


def _replica_size(given: dict[str, Any]) -> int:
    return int(given.get("pipeline", 1) * given.get("tensor", 1))


def axes_of(given: dict[str, Any]) -> Axes:
    """Sizes that do not fit together are the compiler's to report."""
    world = given.get("nodes", 1) * given.get("devices_per_node", 1)
    data = given.get("data") or max(1, world // _replica_size(given))
    shard = given["shard"] if isinstance(given.get("shard"), int) else data
    zero = given.get("zero", 0) if shard != 1 else 0
    return Axes(data, given.get("tensor", 1), given.get("expert", 1), zero, shard if zero else 1)


def _section(given: dict[str, Any], *same: str, **renamed: str) -> dict[str, Any]:
    fields = {**{name: name for name in same}, **renamed}
    values = {field: given[name] for field, name in fields.items() if name in given}
    return {
        field: each.upper() if isinstance(each, str) else each for field, each in values.items()
    }


def sections(given: dict[str, Any], pads_eval: bool) -> dict[str, Any]:
    """The parts of a model file that the settings decide."""
    cluster = ("nodes", "devices_per_node", "pipeline", "data", "tensor", "expert", "zero", "shard")
    train_set = _section(given, "samples", "last_batch", "sharding")
    eval_set = _section(given, "sharding", samples="eval_samples", last_batch="eval_last_batch")
    # Evaluation must count every row, even if some layer takes only full microbatches.
    if pads_eval and "eval_samples" not in given and "eval_last_batch" not in given:
        eval_set["last_batch"] = "PAD"
    parts = {
        "cluster": _section(given, *cluster, "memory_bytes") | _links(given),
        "batch": _section(
            given, "micro", "accumulation", "eval_micro", **{"global": "global_batch"}
        ),
        "partition": _section(given, "stages_per_rank", "placement", "layers_per_stage"),
        "schedule": _section(given, "activation_limit_bytes", kind="schedule"),
        "train_set": train_set,
    }
    # An empty eval_set still says that the job evaluates.
    return {**{name: part for name, part in parts.items() if part}, "eval_set": eval_set}
