"""Samples the layers of a split a second time, as one rank of a job has them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ppc._base.errors import Error, bad_input
from ppc._base.expressions import Point
from ppc._base.garbage import collecting_rarely
from ppc._base.layers import Layer
from ppc._base.modes import in_mode
from ppc._base.spreading import Axes, LayerCall
from ppc._capture import spreading
from ppc._capture.capture import spread_model
from ppc._model.data import Data
from ppc._model.model import Model
from ppc._split.split import Split
from ppc._split.study import cause_of, place_of
from ppc._whole.fitting import fit
from ppc._whole.rehearsal import LayerFailedError, Rehearsals, Returned
from ppc._whole.sampled import describe_sampled
from ppc._whole.sizes import Sizes, Tensors


@collecting_rarely()
def sample_again(
    split: Split,
    layers: list[Layer],
    data: Data,
    sizes: Sizes,
    as_batch: Any,
    model: Model,
    axes: Axes,
) -> Model:
    """`as_batch` turns a sample's fields into `(x, y)`."""
    spread = spreading.spread_of(model, layers, axes, split.study.device)
    lengths = spreading.lengths_to_cut(model, layers, spread)
    batches = sizes.batches({x.name for each in lengths for x in each.free_symbols}, axes.tensor)

    def run(batches: list[Tensors], backward: bool) -> list[list[Returned]]:
        with split.study.without_weights() as (stand_ins, made_up):
            rehearsals = Rehearsals(layers, split.study.device, stand_ins, made_up)
            try:
                return [rehearsals.run(x, y, True, backward) for x, y in map(as_batch, batches)]
            except LayerFailedError as error:
                with spreading.blaming(error.layer, axes):
                    raise _as_error(error.__cause__) from error.__cause__

    with spread.running():
        sizes = replace(sizes, samples=list(zip(batches, run(batches, True), strict=True)))
        evaluated: list[Returned] = []
        if model._respreading and model._respreading.uses_groups and not model.eval_fault:
            with in_mode([split.study.layer], False):
                evaluated = run(batches[:1], False)[0]
        points, captured = list(map(sizes.point, batches)), []
        pairs = zip(model.layers, describe_sampled(split, layers, data, sizes)[1], strict=True)
        for index, (first, again) in enumerate(pairs):
            with spreading.blaming(layers[index], axes):
                calls = _fitted([_calls(each[index]) for _, each in sizes.samples], points)
            if evaluated:
                calls = spreading.with_eval_mode(calls, _calls(evaluated[index]).copy)
            captured.append(spreading.as_spread(first, again, calls, spread))
        return spread_model(model, layers, captured, spreading.multiples(lengths, axes.tensor)[1])


def _as_error(cause: Any) -> Error:
    if isinstance(cause, Error):
        return cause
    return bad_input(
        f"the layer fails once it is cut: {cause_of(cause)}",
        "check tp_plan; the code between cut modules must take its sizes from its tensors",
        *place_of(cause),
    )


def _calls(returned: Returned) -> list[LayerCall]:
    assert returned.usage
    return returned.usage.recordings[0].calls


def _fitted(samples: list[list[LayerCall]], points: Sequence[Point]) -> list[LayerCall]:
    if any(spreading.outline(each) != spreading.outline(samples[0]) for each in samples):
        raise spreading.refuse_varying_calls()
    calls = []
    for alike in zip(*samples, strict=True):
        call = alike[0]
        if call.elements is not None:
            call = replace(call, elements=fit([int(x.elements or 0) for x in alike], points, {}))
            if call.elements is None:
                raise spreading.refuse_varying_calls()
        elif call.usual_elements is not None:
            seen = [x.usual_elements for x in alike]
            is_known = all(each is not None and each.is_Integer for each in seen)
            usual = fit([int(each or 0) for each in seen], points, {}) if is_known else None
            call = replace(call, usual_elements=usual)
        calls.append(call)
    return calls
