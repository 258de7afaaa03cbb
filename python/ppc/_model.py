"""A captured model, and its form as a model file."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Unpack

import torch

from ppc import _native, _settings
from ppc._costs import Cost, CostModel
from ppc._data import Dim
from ppc._errors import bad_input, unknown_name, warn
from ppc._settings import Settings
from ppc._signature import Refusal
from ppc._values import DTYPE_NAMES, Layout, TensorType, Values

_ADAM_STATES = 2


@dataclass(frozen=True)
class CapturedLayer:
    name: str
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    reads: tuple[str, ...]
    trainable_bytes: int
    weight_bytes: int  # of all its parameters and buffers

    layout: Layout = field(repr=False)  # of what it is called with
    unpack: bool = field(repr=False)
    refusals: tuple[Refusal, ...] = field(repr=False)
    row_limit: int | None = field(repr=False)
    costs: CostModel = field(repr=False)
    writes_input: bool = field(repr=False)
    has_batch_norm: bool = field(repr=False)


@dataclass(frozen=True)
class Tie:
    layers: tuple[str, ...]
    parameter: TensorType


@dataclass
class Model:
    """What `ppc.capture` found. It holds no module and no tensor."""

    name: str
    x: Values
    y: Values
    example_rows: int
    dims: tuple[Dim, ...]
    assumptions: tuple[str, ...]
    layers: tuple[CapturedLayer, ...]
    ties: tuple[Tie, ...]
    autocast: torch.dtype | None
    _last_settings: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def costs(self, rows: int, optimizer_states: float = _ADAM_STATES) -> list[Cost]:
        """Of each layer, for a microbatch with every other dimension at its largest."""
        point = {"b": rows, **{dim.name: dim.largest for dim in self.dims}}
        costs = []
        for layer in self.layers:
            cost = layer.costs.at(point)
            held = layer.weight_bytes + math.ceil(layer.trainable_bytes * (1 + optimizer_states))
            costs.append(replace(cost, parameter_bytes=cost.parameter_bytes + held))
        return costs

    def save(self, path: str | os.PathLike[str], **settings: Unpack[Settings]) -> None:
        """Writes a .pb, .txtpb or .json file for the `ppc` command.

        The settings are those of `ppc.compile`, and add to those of its latest call on this model.
        Without a batch size, the example counts as one microbatch.
        """
        given = _settings.checked(settings)
        inherited = dict(self._last_settings)
        if given.keys() & {"world_size", "nodes", "devices_per_node"}:
            for name in ("world_size", "nodes", "devices_per_node"):
                inherited.pop(name, None)
        if given or inherited:
            given = _settings.with_cluster({**inherited, **given})
        else:
            warn(
                f"{os.fspath(path)} has no cluster, which `ppc compile` needs: save it after "
                "ppc.compile, or pass world_size=, pipeline=, micro= and accumulation= to save; "
                "or add them later with `ppc import --model`"
            )
        # Costs mean nothing without the rows that they are for: `ppc import` scales from these.
        if not given.keys() & {"micro", "global_batch"}:
            given["micro"] = self.example_rows
        _native.save_model(self._to_json(given), os.fspath(path))

    def __str__(self) -> str:
        lines = [f"{self.name}: x is {self.x}, y is {self.y}"]
        for layer in self.layers:
            takes = ", ".join([*map(str, layer.inputs), *layer.reads])
            lines.append(f"  {layer.name}: {takes} -> {', '.join(map(str, layer.outputs))}")
        lines += [f"  {' and '.join(tie.layers)} share {tie.parameter.name}" for tie in self.ties]
        return "\n".join(lines)

    def _to_json(self, given: dict[str, Any]) -> str:
        costs = self.costs(_micro_rows(given), given.get("optimizer_states", _ADAM_STATES))
        recomputed = self._recomputed(given.get("recompute", False))
        document = {
            "name": self.name,
            "symbols": [
                {"name": dim.name, "min": dim.min, "max": dim.max, "varies": "BY_MICROBATCH"}
                for dim in self.dims
            ],
            "assume": self.assumptions,
            "data": _tensors((*self.x.types, *self.y.types)),
            "layers": [
                _layer(layer, cost, layer.name in recomputed)
                for layer, cost in zip(self.layers, costs, strict=True)
            ],
            "ties": [
                {"layers": tie.layers, "parameter": _tensors([tie.parameter])[0]}
                for tie in self.ties
            ],
            **_settings.sections(given, any(layer.refusals for layer in self.layers)),
        }
        return json.dumps(document)

    def _recomputed(self, chosen: Any) -> set[str]:
        names = [layer.name for layer in self.layers]
        if isinstance(chosen, bool):
            return set(names if chosen else ())
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            raise bad_input(f"recompute is {chosen!r}", "give True, or a list of names or indices")
        indices = range(-len(names), len(names))
        wanted = {
            names[each] if isinstance(each, int) and each in indices else each for each in chosen
        }
        for unknown in wanted - set(names):
            raise unknown_name("layer", unknown, names)
        return wanted


def _micro_rows(given: dict[str, Any]) -> int:
    """The rows to state costs for. Sizes that do not fit together are the compiler's to report."""
    if "micro" in given or "global_batch" not in given:
        return int(given.get("micro", 1))
    replicas = max(1, given["nodes"] * given["devices_per_node"] // given.get("pipeline", 1))
    return max(1, int(given["global_batch"] // (given.get("accumulation", 1) * replicas)))


def _tensors(types: Iterable[TensorType]) -> list[dict[str, Any]]:
    return [
        {
            "name": each.name,
            "dtype": DTYPE_NAMES[each.dtype].upper(),
            "shape": each.shape,
            "requires_grad": each.requires_grad,
        }
        for each in types
    ]


def _layer(layer: CapturedLayer, cost: Cost, recompute: bool) -> dict[str, Any]:
    return {
        "name": layer.name,
        "inputs": _tensors(layer.inputs),
        "outputs": _tensors(layer.outputs),
        "reads": layer.reads,
        "cost": {name: round(value, 3) for name, value in asdict(cost).items()},
        "recompute": recompute,
    }
