"""Compiles and verifies a captured model, with the same libraries as the `ppc` command."""

import os
from dataclasses import dataclass, replace
from typing import Unpack

from ppc import _native, _settings
from ppc._errors import Diagnostic, Error, bad_input, warn
from ppc._expressions import evaluate
from ppc._model import Model
from ppc._settings import Settings


@dataclass(frozen=True)
class Stage:
    layers: range
    rank: int  # within the pipeline


@dataclass(frozen=True)
class Simulation:
    """One training step, as the model's costs predict it. Reductions count as free."""

    step_seconds: float
    bubble: float  # the share of the step in which even the busiest rank idles
    peak_bytes: tuple[int, ...]  # on each pipeline rank


class Plan:
    """A plan that the verifier has proved. `ppc.compile` and `ppc.load_plan` make one."""

    def __init__(self, proof: _native.Plan, model: Model | None) -> None:
        summary = proof.summary()
        sizes = summary["sizes"]
        self._proof = proof
        self._summary = summary
        self.model = model
        self.digest: str = summary["digest"]
        self.schedule: str = summary["schedule"].lower()
        self.world_size: int = sizes["world"]
        self.pipeline: int = sizes["pipeline"]
        self.data: int = sizes["data"]
        self.micro: int = sizes["micro"]
        self.eval_micro: int = sizes["eval_micro"]
        self.accumulation: int = sizes["accumulation"]
        self.stages = tuple(Stage(range(at, at + n), rank) for at, n, rank in summary["stages"])
        self.proved: tuple[str, ...] = tuple(summary["proved"])
        self.assumed: tuple[str, ...] = tuple(summary["assumed"])
        for diagnostic in summary["warnings"]:
            warn(str(diagnostic))

    def simulate(self) -> Simulation:
        nanoseconds, bubble, peak_bytes = self._proof.simulate()
        return Simulation(nanoseconds / 1e9, bubble, tuple(peak_bytes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .pb, .txtpb or .json file, for `ppc.load_plan` or the `ppc` command."""
        self._proof.save(os.fspath(path))

    def __repr__(self) -> str:
        return (
            f"<ppc.Plan {self.digest}: {self.schedule}, "
            f"pipeline {self.pipeline} x data {self.data}, "
            f"{self.accumulation} microbatches of {self.micro}, "
            f"layers per stage {[len(stage.layers) for stage in self.stages]}>"
        )


def compile(model: Model, **settings: Unpack[Settings]) -> Plan:
    """Partitions and schedules the model, and proves the plan. Raises `Error` with every fault.

    It talks to no other rank: equal models and settings give equal plans.
    """
    if not isinstance(model, Model):
        raise bad_input(
            f"a {type(model).__name__} cannot be compiled", "pass it to ppc.capture first"
        )
    given = model._last_settings = _settings.with_cluster(_settings.checked(settings))
    try:
        proof = _native.compile(model._to_json(given), model.name, given.get("effort", 1))
    except Error as error:
        raise Error(_with_cause(each, model) for each in error.diagnostics) from None
    padded = [each.name for each in model.layers if each.has_batch_norm]
    if padded and given.get("last_batch") == "pad":
        warn(
            f'with last_batch="pad", the padding enters the batch statistics of layer `{padded[0]}`'
            '; use "drop", or "keep" with samples='
        )
    return Plan(proof, model)


def load_plan(path: str | os.PathLike[str], model: Model | None = None) -> Plan:
    """Reads a plan and proves it again.

    A file does not say how a layer's tensors are wrapped, or whether it runs under autocast. Pass
    the captured `model` if layers exchange more than plain tuples and dicts of tensors.
    """
    return Plan(_native.load_plan(os.fspath(path)), model)


def _with_cause(diagnostic: Diagnostic, model: Model) -> Diagnostic:
    """Adds what capture saw the layer do, at the sizes for which the verifier found the fault."""
    if any(each.label.startswith("assumption") for each in diagnostic.locations):
        return replace(diagnostic, notes=(*diagnostic.notes, *_causes_of_assumptions(model)))
    if diagnostic.code != "shape-mismatch" or "b" not in diagnostic.witness:
        return diagnostic
    point = {**{dim.name: dim.largest for dim in model.dims}, **diagnostic.witness}
    policies = '"drop"' if any(each.has_batch_norm for each in model.layers) else '"drop" or "pad"'
    labels = " ".join(each.label for each in diagnostic.locations)
    for layer in (each for each in model.layers if f"layer `{each.name}`" in labels):
        for refusal in (each for each in layer.refusals if evaluate(each.condition, point)):
            return replace(
                diagnostic,
                locations=(refusal.location,),
                notes=(
                    *diagnostic.notes,
                    f"layer `{layer.name}` does not work then: {refusal.reason}",
                ),
                help="make the layer work for these sizes; or rule them out, with another micro, "
                f"last_batch={policies}, or a narrower ppc.Dim",
            )
    return diagnostic


def _causes_of_assumptions(model: Model) -> list[str]:
    notes = [
        f"layer `{layer.name}` takes a path of its own for each row count, as len(x) does, and was "
        f"tried up to {layer.row_limit} rows: use x.shape[0], or raise capture's max_rows"
        for layer in model.layers
        if layer.row_limit
    ]
    reasons = [(layer.name, each.reason) for layer in model.layers for each in layer.refusals[:1]]
    return notes + [f"layer `{name}` has limits: {reason}" for name, reason in reasons]
