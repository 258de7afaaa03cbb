"""Captures layers a second time, as one rank of a job has them: cut, and with their collectives.

The first capture has made all the checks that need the layers as their user wrote them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import sympy
import torch

from ppc._base.errors import Error, bad_input, fault
from ppc._base.expressions import Expr, Point, Select, evaluate, is_expressible, symbol, to_text
from ppc._base.layers import Layer
from ppc._base.spreading import Axes, LayerCall
from ppc._costs.costs import CostModel, Times
from ppc._costs.hardware import Speeds
from ppc._costs.lifetimes import Recording
from ppc._fakes.signature import Signature
from ppc._model.captured import CapturedLayer
from ppc._model.model import Model
from ppc._spread.spread import Spread


@dataclass(frozen=True)
class _Shared:
    """The members of a tensor group each do a part of the work."""

    whole: CostModel
    members: int

    def at(self, point: Point, speeds: Speeds | None = None, members: int = 1) -> Times:
        return self.whole.at(point, speeds, self.members * members)


def spread_of(model: Model, layers: list[Layer], axes: Axes, device: torch.device) -> Spread:
    spread = Spread.pretending(layers, axes, model._styles, device)
    usages = (usage for layer in model.layers for _, usage in layer.counted.paths)
    spread.whole_reshapes = {x for each in usages for run in each.recordings for x in run.reshapes}
    return spread


def lengths_to_cut(model: Model, layers: list[Layer], spread: Spread) -> list[Expr]:
    """The sizes that sequence parallelism cuts, and that are not fixed."""
    if not spread.cutting.cuts_sequence:
        return []
    size = spread.axes.tensor
    lengths = dict.fromkeys(
        each.sizes[1]
        for layer, captured in zip(layers, model.layers, strict=True)
        if any(spread.cutting.look_of(layer.modules()))
        for each in captured.inputs
        if each.requires_grad or each.dtype.is_floating_point
        if len(each.sizes) == 3
    )
    for length in (each for each in lengths if each.is_Integer and each % size):
        raise bad_input(
            f"sequence parallelism cannot cut a length of {length} into {size} equal parts",
            f"pad the sequences to a multiple of {size}",
        )
    return [each for each in lengths if not each.is_Integer]


def as_spread(
    first: CapturedLayer, again: CapturedLayer, calls: Sequence[LayerCall], spread: Spread
) -> CapturedLayer:
    """Its times are those of the first capture, which may have measured them."""
    is_cut = any(
        not x.is_expert and x.shape != y.shape
        for x, y in zip(again.weights.each, first.weights.each, strict=True)
    )
    costs = _Shared(first.costs, spread.axes.tensor) if is_cut else first.costs
    return replace(again, costs=costs, calls=tuple(calls), whole_inputs=first.inputs)


@contextmanager
def blaming(layer: Layer, axes: Axes) -> Iterator[None]:
    """The same code has run whole, so the cut is the cause."""
    try:
        yield
    except Error as error:
        first, *others = error.diagnostics
        sizes = f"tensor {axes.tensor} x expert {axes.expert} x data {axes.data}"
        note = f"this is {layer.title} as one rank of {sizes} has it"
        locations = first.locations or (layer.location,)
        raise Error(
            [replace(first, notes=(*first.notes, note), locations=locations), *others]
        ) from error.__cause__


def outline(calls: Sequence[LayerCall]) -> list[LayerCall]:
    return [replace(each, elements=None, usual_elements=None, name="") for each in calls]


def refuse_varying_calls() -> Error:
    return fault(
        "collective-mismatch",
        "the layer's collectives depend on its data or on its sizes, so ranks could differ in them",
        "make the same calls for every microbatch; one with nothing to add can pass zeros",
    )


def calls_of(signature: Signature) -> list[LayerCall]:
    """Those of the usual path, with sizes that hold on the others too."""
    paths = zip(signature.cost.paths, signature.runs, strict=True)
    found = [
        (condition, point, each.complete, _in_our_symbols(each))
        for (condition, usage), (point, _) in paths
        for each in usage.recordings
    ]
    merged = next((calls for *_, complete, calls in found if complete), found[0][-1])
    for condition, point, complete, calls in found:
        if outline(calls) != outline([x for x in merged if complete or not x.backward]):
            raise refuse_varying_calls()
        for at, (ours, theirs) in enumerate(zip(merged, calls, strict=False)):
            if ours.elements is None or theirs.elements is None:
                continue
            if evaluate(ours.elements, point) != evaluate(theirs.elements, point):
                merged[at] = replace(
                    ours, elements=Select(condition, theirs.elements, ours.elements)
                )
    return merged


def _in_our_symbols(recording: Recording) -> list[LayerCall]:
    ours = {theirs: symbol(name) for theirs, name in recording.names.items()}

    def translated(call: LayerCall) -> LayerCall:
        if (usual := call.usual_elements) is not None:
            is_known = usual.free_symbols <= ours.keys() and is_expressible(usual.xreplace(ours))
            return replace(call, usual_elements=usual.xreplace(ours) if is_known else None)
        if call.elements is None:
            return call
        elements = call.elements.xreplace(ours)
        if not call.elements.free_symbols <= ours.keys() or not is_expressible(elements):
            raise refuse_varying_calls()
        return replace(call, elements=elements)

    return list(map(translated, recording.calls))


def with_eval_mode(
    calls: Sequence[LayerCall], read_in_eval_mode: Callable[[], Sequence[LayerCall]]
) -> list[LayerCall]:
    """Marks those that evaluation leaves out, such as a normalisation's over the replicas."""
    if all(each.backward or not each.name for each in calls):
        return list(calls)
    left = [(each.name, each.kind) for each in read_in_eval_mode() if not each.backward]
    marked = []
    for each in calls:
        is_made = bool(left) and left[0] == (each.name, each.kind)
        del left[: int(is_made)]
        marked.append(replace(each, training_only=not (is_made or each.backward)))
    return marked


def multiples(lengths: list[Expr], size: int) -> tuple[list[Expr], tuple[str, ...]]:
    conditions = [sympy.Eq(each % size, 0) for each in lengths]
    return conditions, tuple(map(to_text, conditions))
