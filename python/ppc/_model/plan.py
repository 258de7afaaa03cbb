"""Compiles and verifies a captured model, with the same libraries as the `ppc` command."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ppc._base import core, modes
from ppc._base.errors import Diagnostic, Error, bad_input, warn
from ppc._base.expressions import evaluate
from ppc._base.layers import Layer
from ppc._base.spreading import Axes, Styles
from ppc._base.values import DTYPE_NAMES
from ppc._model import matching
from ppc._model.model import Model

_HARMFUL = ("batch-mismatch", "out-of-memory")


@dataclass(frozen=True)
class Stage:
    layers: range
    rank: int  # within the pipeline


@dataclass(frozen=True)
class Simulation:
    """One training step, with its collectives and the optimizer's step, as the costs predict it."""

    step_seconds: float
    bubble: float  # the share of the step in which even the busiest rank idles
    peak_bytes: tuple[int, ...]  # on each pipeline rank
    seconds_by_part: Mapping[str, float]  # of the busiest rank; they add up to the step


@dataclass(frozen=True)
class Choice:
    """What ppc chose where the settings said "auto"."""

    settings: Mapping[str, Any]  # as keywords, with the global batch
    summary: str
    chose_replicas: bool  # so the trainer could not know its share of a batch

    def __str__(self) -> str:
        return self.summary


class Plan:
    """A plan that the verifier has proved. `ppc.compile` and `ppc.load_plan` make one."""

    def __init__(self, proof: core.Proof, model: Model | None) -> None:
        sizes = proof.job.sizes
        self._proof = proof
        self._layers = proof.layers
        self._declared: dict[str, Any] = json.loads(proof.model_json)
        captured = self._declared.get("capture", {})
        dtypes = {name.upper(): dtype for dtype, name in DTYPE_NAMES.items()}
        # Files of the first release say neither, and nor need those that are written by hand.
        self.device_type: str | None = model.device_type if model else captured.get("device")
        self.autocast: torch.dtype | None = (
            model.autocast if model else dtypes.get(captured.get("autocast", ""))
        )
        self._knows_autocast = model is not None or "capture" in self._declared
        self.digest: str = proof.digest
        self.schedule: str = self._declared.get("schedule", {}).get("kind", "ONE_F_ONE_B").lower()
        self.world_size: int = sizes.world
        self.pipeline: int = sizes.pipeline
        self.data: int = sizes.data
        self.tensor: int = sizes.tensor
        self.expert: int = sizes.expert
        self.zero: int = sizes.zero  # 0 where there is no other replica to share with
        self._axes = Axes(sizes.data, sizes.tensor, sizes.expert, sizes.zero, sizes.shard)
        self.micro: int = sizes.micro
        self.eval_micro: int = sizes.eval_micro
        self.accumulation: int = sizes.accumulation
        self.model = model and model._spread_over(self._axes)
        self.stages = tuple(
            Stage(range(each.first_layer, each.first_layer + each.layer_count), each.rank)
            for each in proof.stages
        )
        self.proved: tuple[str, ...] = tuple(proof.proved)
        self.assumed: tuple[str, ...] = tuple(proof.assumed)
        self.estimated: tuple[str, ...] = tuple(proof.estimated)
        self.choice: Choice | None = None
        # The command only warns of these: a dataset with no microbatch, and ties that cannot fit.
        if faults := [each for each in proof.warnings if each.code in _HARMFUL]:
            raise Error(replace(each, severity="error") for each in faults)
        for diagnostic in proof.warnings:
            warn(str(diagnostic))

    def simulate(self) -> Simulation:
        nanoseconds, bubble, peak_bytes, shares = self._proof.simulate()
        parts = {name: each / 1e9 for name, each in shares}
        return Simulation(nanoseconds / 1e9, bubble, tuple(peak_bytes), parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .pb, .txtpb or .json file, for `ppc.load_plan` or the `ppc` command."""
        self._proof.save(path)

    def _check_layers(self, layers: list[Layer], device: torch.device) -> None:
        """Refuses layers, or a device, for which the proof does not hold."""
        if self.device_type not in (None, device.type):
            raise bad_input(
                f"the model was captured for {self.device_type}, but the pipeline runs on "
                f"{device.type}, where its types and its memory may differ",
                f'capture it with device="{device.type}", or pass Pipeline '
                f'device="{self.device_type}"',
            )
        matching.check_layers(self._declared, layers)

    def _check_costs(self, layers: list[Layer], device: torch.device, styles: Styles) -> None:
        """With a model, those have been compared already."""

    def _ranks_of(self, pipeline_rank: int) -> range:
        count = self.world_size // self.pipeline
        return range(pipeline_rank * count, (pipeline_rank + 1) * count)

    def _ranges(self) -> list[tuple[str, int, int]]:
        """Of the symbols that layers may use."""
        symbols = (e for e in self._declared.get("symbols", ()) if e.get("varies") != "BY_RANK")
        return [(e["name"], int(e.get("min", 0)), int(e.get("max", 0))) for e in symbols]

    def _can_meet(self, condition: str) -> bool:
        """Whether the condition holds for some microbatch that the plan was proved for."""
        job, prover = self._proof.job, core.Prover()
        rows = [each for feed in (job.train, job.eval) if feed for each in feed.rows]
        conditions = [*job.layer_assumptions, condition]
        return any(prover.find([("b", *each), *self._ranges()], conditions) for each in rows)

    def _in_eval_mode(self, layers: list[Layer], indices: Iterable[int]) -> dict[nn.Module, str]:
        """The modules of these layers for which the proof covers no other mode."""
        found: dict[nn.Module, str] = {}
        planned = matching.copies(self._declared)
        for index in indices:
            names = planned[index].get("module", {}).get("eval_mode", [])
            if self.model is not None and "module" not in planned[index]:
                names = self.model.layers[index].eval_mode
            found |= modes.find(layers[index], names)
        return found

    def _writes_input(self, index: int) -> bool:
        """Where that is not known, it may."""
        if self.model is not None:
            return self.model.layers[index].writes_input
        module = matching.copies(self._declared)[index].get("module")
        return module is None or bool(module.get("writes_input"))

    def __repr__(self) -> str:
        return (
            f"<ppc.Plan {self.digest}: {self.schedule}, "
            f"pipeline {self.pipeline} x data {self.data}"
            + "".join(
                f", {name} {getattr(self, name)}"
                for name in ("tensor", "expert")
                if getattr(self, name) > 1
            )
            + (f", zero {self.zero}, " if self.zero else ", ")
            + f"{self.accumulation} microbatches of {self.micro}, "
            f"layers per stage {[len(stage.layers) for stage in self.stages]}>"
        )


def prove(model: Model, given: dict[str, Any]) -> Plan:
    """`given` is checked, has its cluster, and leaves nothing open."""
    model._last_settings = given
    document = model._to_json(given)
    try:
        proof = core.compile(document, model.name, given.get("effort", 1))
    except Error as error:
        raise Error(_with_cause(each, model) for each in error.diagnostics) from None
    return Plan(proof, model)


def _with_cause(diagnostic: Diagnostic, model: Model) -> Diagnostic:
    """Adds what capture saw the layer do, at the sizes for which the verifier found the fault."""
    if diagnostic.code == "bad-input" and "b" in diagnostic.witness:
        notes = (
            f"layer `{layer.name}` takes a path of its own for each row count, as len(x) does, and "
            f"was tried up to {layer.row_limit} rows: use x.shape[0], or raise capture's max_rows"
            for layer in model.layers
            if layer.row_limit and diagnostic.witness["b"] > layer.row_limit
        )
        return replace(diagnostic, notes=(*diagnostic.notes, *notes))
    # The layers' types agree, since capture has chained them. So this is a limit.
    if diagnostic.code != "shape-mismatch":
        return diagnostic
    label = diagnostic.locations[0].label
    layer = next((each for each in model.layers if label.endswith(f"layer `{each.name}`")), None)
    if layer is None or not layer.refusals:
        return diagnostic
    point = {"b": model.example_rows, **{dim.name: dim.largest for dim in model.dims}}
    point |= diagnostic.witness
    refusal = next((e for e in layer.refusals if evaluate(e.condition, point)), layer.refusals[0])
    may_pad = not any(each.weights.batch_statistics for each in model.layers)
    policies = '"drop" or "pad"' if may_pad else '"drop"'
    return replace(
        diagnostic,
        locations=(refusal.location,),
        notes=(
            *diagnostic.notes[:-1],
            f"layer `{layer.name}` does not work then: {refusal.reason}",
        ),
        help="make the layer work for these sizes; or rule them out, with another micro, "
        f"last_batch={policies}, or a narrower ppc.Dim",
    )
