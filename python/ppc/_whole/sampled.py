"""Captures the layers of a split from a few runs on the example's own data.

`ppc.capture` proves types for all sizes, but it has no data, and needs each dimension's range. Here
the types are fitted, the plan says so, and the executor checks them before anything is sent.
"""

import functools
from dataclasses import replace
from typing import Any

import sympy

from ppc._base.capturing import capturing
from ppc._base.errors import Diagnostic, Error
from ppc._base.expressions import ROWS, Expr
from ppc._base.layers import Layer, OwnLoss
from ppc._base.modes import in_mode
from ppc._base.values import NOTHING, TensorType, Values
from ppc._capture import side_channels
from ppc._capture.capture import assemble, describe_layer
from ppc._costs.costs import EstimatedCost, SampledCost
from ppc._fakes.fake_run import Call
from ppc._fakes.signature import Refusal, Signature
from ppc._model.captured import CapturedLayer
from ppc._model.data import Data
from ppc._model.model import Model
from ppc._split.split import Split
from ppc._state.reach import find_containers
from ppc._whole.rehearsal import Returned, unknown_size
from ppc._whole.sizes import Sizes


def capture_sampled(
    split: Split, layers: list[Layer], data: Data, sizes: Sizes, name: str
) -> Model:
    calls, captured = describe_sampled(split, layers, data, sizes)
    for mode in split.reading_modes:
        with capturing(), in_mode(layers, mode):
            side_channels.check([side_channels.survey(x, data.typical_point()) for x in calls])
    fault = split.shared.routes[(False,) * len(split.shared.around)]
    eval_fault = fault if isinstance(fault, Diagnostic) else None
    return assemble(name, calls, captured, data, data.assumptions, eval_fault)


def describe_sampled(
    split: Split, layers: list[Layer], data: Data, sizes: Sizes
) -> tuple[list[Call], list[CapturedLayer]]:
    study, seen = split.study, sizes.samples[0][1]
    names = [layer.name for layer in layers] + ["the loss"]
    types = [_values(*each) for each in zip(names, seen, sizes.expressions(), strict=True)]
    loss_fn = layers[-1].loss_fn
    assert isinstance(loss_fn, OwnLoss)
    given_to_loss = types.pop(-2)
    loss_fn.outputs = loss_fn.outputs or given_to_loss
    types[-1] = Values(types[-1].layout, (replace(types[-1].types[0], name="loss"),))
    calls = [
        Call(
            layer,
            types[index - 1] if index else data.x,
            data.y if layer.loss_fn else NOTHING,
            False,
            study.device,
            study.autocast,
            functools.cache(functools.partial(find_containers, layer)),
            {},
        )
        for index, layer in enumerate(layers)
    ]
    costs: dict[int, EstimatedCost] = {}  # Layers that are alike share theirs.
    captured = []
    for index, (call, returned) in enumerate(zip(calls, seen, strict=False)):
        assert returned.usage
        cost = EstimatedCost(((sympy.true, returned.usage),), study.device)
        cost = costs.setdefault(id(returned.usage), cost)
        accepts, refusals = _limits(call.layer, sizes)
        signature = Signature(
            False, types[index], accepts, refusals, None, cost, returned.writes_input, ()
        )
        captured.append(_as_sampled(describe_layer(call, signature, index), data.rows))
    return calls, captured


def _as_sampled(layer: CapturedLayer, rows: int) -> CapturedLayer:
    """Both modes were traced, and no memory is proved that would depend on the mode."""
    return replace(
        layer,
        sampled=True,
        costs=SampledCost(layer.counted, rows),
        weights=replace(layer.weights, in_eval_mode=()),
    )


def _values(name: str, returned: Returned, shapes: list[tuple[Expr | None, ...]]) -> Values:
    if any(None in each for each in shapes):
        raise unknown_size(name)
    members = zip(returned.layout.names("output"), returned.tensors, shapes, strict=True)
    types = (TensorType(path, x.dtype, shape, x.requires_grad) for path, x, shape in members)
    return Values(returned.layout, tuple(types))


def _limits(layer: Layer, sizes: Sizes) -> tuple[Expr, tuple[Refusal, ...]]:
    refusals = tuple(
        Refusal(sympy.Eq(ROWS, rows), _reason(rows, x.__cause__), layer.location_of(x.__cause__))
        for rows, x in sizes.bad_rows.items()
        if x.layer is layer
    )
    return sympy.And(*(sympy.Not(each.condition) for each in refusals)), refusals


def _reason(rows: int, error: Any) -> str:
    text = error.diagnostics[0].message if isinstance(error, Error) else str(error)
    return f"at b = {rows} it raises {type(error).__name__}: " + text.strip().partition("\n")[0]
