"""A captured model, and its form as a model file."""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Unpack

import torch

from ppc._base import core
from ppc._base.errors import Diagnostic, bad_input, unknown_name, warn
from ppc._base.expressions import ROWS, Point, to_text
from ppc._base.spreading import Axes, Styles
from ppc._base.values import DTYPE_NAMES, Values
from ppc._costs.costs import Cost, Times, optimizer_us
from ppc._costs.hardware import Hardware, Speeds
from ppc._costs.memory import SMALL_TENSORS, Memory, Until, scalable, with_copies
from ppc._model import entries, sharding
from ppc._model.captured import CapturedLayer, Tie, Weights
from ppc._model.data import Dim
from ppc._model.settings import (
    Settings,
    axes_of,
    checked,
    left_open,
    sections,
    with_cluster,
    with_hardware,
)

ADAM_STATES = 2
_CALL_US = 100  # what the host takes for a layer's collective, with DTensor's work around it


@dataclass
class Respreading:
    """Captures the layers again, as one rank of a job has them. It is not pickled."""

    capture: Callable[["Model", Axes], "Model"] | None = None
    uses_groups: bool = False  # in the layers' own code
    known: dict[Axes, "Model"] = field(default_factory=dict)

    def __reduce__(self) -> Any:
        return Respreading, (None, self.uses_groups)


@dataclass
class Model:
    """What `ppc.capture` found.

    It holds no module and no tensor, unless tensor or expert parallelism could cut its layers, or
    they make collectives. `compile` then traces them again, at the sizes of the job's groups.
    """

    name: str
    x: Values
    y: Values
    example_rows: int
    dims: tuple[Dim, ...]
    assumptions: tuple[str, ...]
    layers: tuple[CapturedLayer, ...]
    ties: tuple[Tie, ...]
    autocast: torch.dtype | None
    device_type: str
    eval_fault: Diagnostic | None  # With one, the plan has no evaluation.
    strided: tuple[str, ...] = ()  # the fields of the example that are not contiguous
    _last_settings: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _styles: Styles = field(default=Styles(), repr=False, compare=False)
    _respreading: Respreading | None = field(default_factory=Respreading, repr=False, compare=False)

    def _spread_over(self, axes: Axes) -> "Model":
        """As one rank of such a job has it. One that is so already has no `_respreading`."""
        again = self._respreading
        if not again or axes.tensor * axes.expert * (axes.data if again.uses_groups else 1) == 1:
            return self
        if again.capture is None:
            raise bad_input(
                "tensor or expert is set, but the model has no tp_plan of its own, and no experts "
                "that ppc knows",
                "pass tp_plan= or experts= to ppc.capture or ppc.parallelize, or use zero=. A "
                "captured model that was pickled has lost its layers, and must be captured again",
            )
        axes = replace(axes, zero=0, shard=1)
        # Only a layer's own code can tell how many replicas there are.
        if (key := axes if again.uses_groups else replace(axes, data=1)) not in again.known:
            again.known[key] = replace(again.capture(self, axes), _respreading=None)
        return again.known[key]

    def costs(
        self, rows: int, optimizer_states: float = ADAM_STATES, eval_rows: int = 0
    ) -> list[Cost]:
        """Of each layer, for a microbatch with every other dimension at its largest, or typical."""
        return self._costs(rows, optimizer_states, eval_rows, None)

    def _costs_for(self, given: dict[str, Any]) -> list[Cost]:
        states, eval_rows = given.get("optimizer_states", ADAM_STATES), given.get("eval_micro", 0)
        return self._costs(_micro_rows(given), states, eval_rows, given.get("hardware"))

    def _point(self, rows: int) -> dict[str, int]:
        return {"b": rows, **{dim.name: dim.largest for dim in self.dims}}

    def _times(self, rows: int, hardware: Hardware | None, members: int = 1) -> list[Times]:
        point, found = self._point(rows), []
        for layer in self.layers:
            speeds = self._speeds(layer, hardware)
            forward, inputs, weights = layer.costs.at(point, speeds, members)
            if speeds:
                forward += _CALL_US * sum(not each.backward for each in layer.calls)
                inputs += _CALL_US * sum(each.backward for each in layer.calls)
            found.append(Times(forward, inputs, weights))
        return found

    def _speeds(self, layer: CapturedLayer, hardware: Hardware | None) -> Speeds | None:
        is_half = self.autocast or any(each.dtype.itemsize < 4 for each in layer.weights.each)
        return (hardware.half if is_half else hardware.single) if hardware else None

    def _costs(
        self, rows: int, optimizer_states: float, eval_rows: int, hardware: Hardware | None
    ) -> list[Cost]:
        point = self._point(rows)
        memories = self._memories(point)
        if eval_rows > rows > 0 and not self.eval_fault:
            larger = self._memories(point | {"b": eval_rows})
            memories = scalable(memories, larger, Fraction(rows, eval_rows))
        costs = []
        times = self._times(rows, hardware)
        for layer, memory, own_times in zip(self.layers, memories, times, strict=True):
            weights = layer.weights
            # The gradients of 16-bit parameters are summed in 32 bits.
            held = max(layer.weight_bytes, weights.trainable_bytes + memory.state_bytes)
            held += sum(weights.halves) + math.ceil(layer.trainable_bytes * (1 + optimizer_states))
            # They are rounded when no pass runs, whose bytes would cover the small tensors.
            held += SMALL_TENSORS if weights.halves else 0
            complete = memory.complete and not weights.recurrent
            saved = memory.own_activation_bytes + memory.shared_activation_bytes
            deferred = memory.own_weight_grad_bytes + memory.shared_weight_grad_bytes
            costs.append(
                Cost(
                    *own_times,
                    activation_bytes=saved,
                    weight_grad_bytes=deferred if complete else saved,
                    parameter_bytes=held + memory.lasting_bytes,
                    memory=memory if complete else None,
                )
            )
        return costs

    @property
    def _strided_data(self) -> list[str]:
        """Tokens and labels are often views, even where the example's are not."""
        types = (*self.x.types, *self.y.types)
        return [t.name for t in types if t.name in self.strided or not t.dtype.is_floating_point]

    @property
    def _pads_eval(self) -> bool:
        """Whether a short microbatch of evaluation is padded, where the settings do not say."""
        limited = [layer for layer in self.layers if layer.refusals]
        # A field without rows cannot be padded, so that is only for a limit on the rows.
        types = (*self.x.types, *self.y.types)
        if any(t.sizes and t.sizes[0].is_Symbol and t.sizes[0] != ROWS for t in types):
            limited = [layer for layer in limited if layer.accepts.has(ROWS)]
        return bool(limited) and not any(
            "eval" in layer.weights.batch_statistics for layer in self.layers
        )

    def _memories(self, point: Point) -> list[Memory]:
        types = {each.name: each for each in (*self.x.types, *self.y.types)}
        known: dict[Any, Memory] = {}  # Layers that look alike were traced once.
        chain: list[Memory] = []
        after_product = False
        for index, layer in enumerate(self.layers):
            key = id(layer.counted), index == 0, after_product
            if key not in known:
                known[key] = layer.counted.memory(point, index == 0, after_product)
            # It is given copies of the data that is strided, and of all of it if it writes.
            copied = [name for name in layer.reads if name in self._strided_data]
            copied += layer.reads if layer.writes_input else ()
            copies = sum(entries.type_bytes(types[name], point) for name in copied)
            memory = known[key].holding(copies, Until.WEIGHT_GRADIENT)
            if copies:  # What seemed a view of the data may be one of a copy.
                outputs = (replace(e, bytes=e.bytes or e.type_bytes) for e in memory.outputs)
                memory = replace(memory, outputs=tuple(outputs))
            chain.append(memory)
            after_product |= known[key].has_product
        return with_copies(chain)

    def save(self, path: str | os.PathLike[str], **settings: Unpack[Settings]) -> None:
        """Writes a .pb, .txtpb or .json file for the `ppc` command.

        The settings are those of `ppc.compile`, and add to those of its latest call on this model.
        Without a batch size, the example counts as one microbatch.
        """
        given = checked(settings)
        for name in sorted(left_open(given)):
            raise bad_input(
                f'{name} is "auto", but a model file has a value for it',
                "let ppc.compile choose, and then call save without it",
            )
        inherited = dict(self._last_settings)
        if given.keys() & {"world_size", "nodes", "devices_per_node"}:
            for name in ("world_size", "nodes", "devices_per_node"):
                inherited.pop(name, None)
        if given or inherited:
            given = with_hardware(with_cluster({**inherited, **given}), self.device_type)
        else:
            warn(
                f"{os.fspath(path)} has no cluster, which `ppc compile` needs: save it after "
                "ppc.compile, or pass world_size=, pipeline=, micro= and accumulation= to save; "
                "or add them later with `ppc import --model`"
            )
        # Costs mean nothing without the rows that they are for: `ppc import` scales from these.
        if not given.keys() & {"micro", "global_batch"}:
            given["micro"] = self.example_rows
        core.save_model(self._to_json(given), path)

    def __str__(self) -> str:
        lines = [f"{self.name}: x is {self.x}, y is {self.y}"]
        for layer in self.layers:
            takes = ", ".join([*map(str, layer.inputs), *layer.reads])
            limit = f", only where {to_text(layer.accepts)}" if layer.refusals else ""
            lines.append(f"  {layer.name}: {takes} -> {', '.join(map(str, layer.outputs))}{limit}")
        lines += [f"  {' and '.join(tie.layers)} share {tie.parameter.name}" for tie in self.ties]
        return "\n".join(lines)

    def _to_json(self, given: dict[str, Any]) -> str:
        return json.dumps(self._spread_over(axes_of(given))._document(given))

    def _document(self, given: dict[str, Any], costs: list[Cost] | None = None) -> dict[str, Any]:
        """`costs` saves the work of `_costs_for`."""
        states, costs = given.get("optimizer_states", ADAM_STATES), costs or self._costs_for(given)
        recomputed, axes = self._recomputed(given.get("recompute")), axes_of(given)
        document: dict[str, Any] = {
            "name": self.name,
            "capture": {
                "device": self.device_type,
                "optimizer_states": states,
                "strided_data": self._strided_data,
            },
            "symbols": [
                {"name": dim.name, "min": dim.min, "max": dim.max, "varies": "BY_MICROBATCH"}
                | ({} if dim.typical is None else {"typical": dim.typical})
                for dim in self.dims
            ],
            "assume": self.assumptions,
            "data": entries.of_tensors((*self.x.types, *self.y.types)),
            "layers": [
                entries.of_layer(layer, cost, layer.name in recomputed, axes, states)
                for layer, cost in zip(self.layers, costs, strict=True)
            ],
            "ties": [entries.of_tie(tie, axes, states) for tie in self.ties],
            **sections(given, self._pads_eval),
        }
        point, hardware = self._point(_micro_rows(given)), given.get("hardware")
        for layer, entry in zip(self.layers, document["layers"], strict=True):
            moved = sharding.updated_bytes(layer.weights.each, axes, states)
            update = optimizer_us(moved, self.device_type, self._speeds(layer, hardware))
            entry["cost"]["optimizer_us"] = round(update, 3)
            entry["cost"]["traffic"] = sharding.exchanges(layer.calls, point)
        if given.get("estimates_peak") and hardware:
            document["estimate"] = {"device": hardware.name, "device_bytes": hardware.total_bytes}
        if self.eval_fault:
            del document["eval_set"]
        if self.autocast is not None:
            document["capture"]["autocast"] = DTYPE_NAMES[self.autocast].upper()
        for layer in self.layers:
            check_padding(document, layer.name, layer.weights)
        return document

    def _recomputed(self, chosen: Any) -> set[str]:
        names = [layer.name for layer in self.layers]
        if chosen is None:
            return {layer.name for layer in self.layers if layer.recompute}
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


def check_padding(document: dict[str, Any], name: str, weights: Weights) -> None:
    """Padding repeats a row, and only the loss leaves it out."""
    for phase in sorted(weights.batch_statistics, reverse=True):
        if document.get(f"{phase}_set", {}).get("last_batch") == "PAD":
            prefix = "eval_" if phase == "eval" else ""
            raise bad_input(
                f'with {prefix}last_batch="pad", the padding would enter the batch statistics of '
                f"layer `{name}`",
                f'use {prefix}last_batch="drop", or "keep" with {prefix}samples=',
            )


def _micro_rows(given: dict[str, Any]) -> int:
    """The rows to state costs for. Sizes that do not fit together are the compiler's to report."""
    if "micro" in given or "global_batch" not in given:
        return int(given.get("micro", 1))
    replicas = axes_of(given).data
    return max(1, int(given["global_batch"] // (given.get("accumulation", 1) * replicas)))
