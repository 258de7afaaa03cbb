"""Turns PyTorch modules into a model that the compiler can read."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from ppc._base.capturing import capturing
from ppc._base.capturing import is_capturing as is_capturing
from ppc._base.errors import Diagnostic, Error, bad_input, fault
from ppc._base.expressions import ROWS, Domain, Expr, to_text
from ppc._base.garbage import collecting_rarely
from ppc._base.layers import Layer, Layers, LossFunction, Piece, read_layers, shared_parameters
from ppc._base.modes import in_mode
from ppc._base.progress import progress
from ppc._base.spreading import Axes, LayerCall, Styles
from ppc._base.values import NOTHING, TENSOR, TensorType, Values, check_sendable
from ppc._capture import evaluation, side_channels, spreading
from ppc._capture.profile import measure
from ppc._capture.side_channels import Survey
from ppc._capture.twins import Twins
from ppc._cluster.distributed import choose_device
from ppc._fakes.fake_run import Call
from ppc._fakes.recall import Results
from ppc._fakes.signature import Signature, first_point, read_signature
from ppc._model.captured import CapturedLayer, Tie, Weights
from ppc._model.data import Data, Dynamic
from ppc._model.model import Model, Respreading
from ppc._spread.cutting import may_be_cut, refuse_distributed
from ppc._spread.spread import Spread
from ppc._state.reach import find_containers

_DEFAULT_MAX_ROWS = 64


def capture(
    layers: Layers,
    loss_fn: LossFunction,
    example: tuple[Any, Any],
    *,
    dynamic: Dynamic | None = None,
    autocast: torch.dtype | None = None,
    profile: bool = False,
    device: torch.device | str | None = None,
    max_rows: int = _DEFAULT_MAX_ROWS,
    name: str = "model",
    tp_plan: Mapping[str, Any] | None = None,
    sequence_parallel: bool = False,
    experts: Sequence[str] | None = None,
) -> Model:
    """Reads each layer's types and costs. The layers are not changed, and may be on `meta`.

    Args:
        layers: Each takes what the one before it returns; the first takes `x`.
        loss_fn: Takes the last layer's output and `y`, and returns the loss, or `(loss, metrics)`.
        example: `(x, y)` with any number of rows. Either may be a tuple or dict of tensors.
        dynamic: Further sizes that vary, by field and axis: `{"x": {1: s}, "y": {1: s}}`.
        autocast: The dtype to run under. Default: that of an enclosing `torch.autocast`.
        profile: Measure the costs. All ranks must then make this call, to agree on them.
        device: Where the layers will run. Default: as for `Pipeline`.
        max_rows: How far to try a layer that takes a path of its own for each row count.
        name: For diagnostics and files.
        tp_plan: For `tensor=`: the parallel style of each module, by a pattern of its name.
            Default: the plan of a transformers model.
        sequence_parallel: For `tensor=`: between its cut modules, a block holds a part of the
            sequence.
        experts: For `expert=`: patterns of the names of the modules that hold the experts.
    """
    given = read_layers(layers, loss_fn)
    for layer in given:
        refuse_distributed(layer.module, layer.title)
    data = Data(example, dynamic or {})
    where = choose_device(device, given)
    autocast = choose_autocast(autocast, where)
    reader = _Reader(given, data, where, autocast, max_rows)
    alone = Spread([], None, Styles(), where)
    with capturing(), collecting_rarely(), alone.running():
        with progress("capturing layers", len(given)) as report:
            for done, layer in enumerate(given):
                report(done, layer.title)
                reader.read(layer)
        side_channels.check(reader.surveys)
        captured = reader.declare()
        eval_fault = evaluation.find_fault(
            reader.surveys, reader.signatures, data, reader.domain, max_rows
        )
    if profile:
        with alone.running():
            costs = measure(reader.calls, reader.signatures, data, reader.domain)
        captured = [replace(each, costs=cost) for each, cost in zip(captured, costs, strict=True)]
    model = assemble(name, reader.calls, captured, data, reader.assumptions, eval_fault)
    styles = Styles(tp_plan, bool(sequence_parallel), experts)
    return ready_to_spread(model, given, styles, alone.was_asked, reader.read_again)


def ready_to_spread(
    model: Model,
    layers: list[Layer],
    styles: Styles,
    uses_groups: bool,
    again: Callable[[Model, Axes], Model],
) -> Model:
    keeps_layers = uses_groups or may_be_cut(layers, styles)
    respreading = Respreading(again if keeps_layers else None, uses_groups)
    return replace(model, _styles=styles, _respreading=respreading)


def spread_model(
    model: Model, layers: list[Layer], captured: list[CapturedLayer], assumptions: tuple[str, ...]
) -> Model:
    """Within `Spread.running`, so that the ties have the sizes of one rank."""
    assumptions = tuple(dict.fromkeys((*model.assumptions, *assumptions)))
    ties = tuple(_read_ties(layers))
    return replace(model, layers=tuple(captured), ties=ties, assumptions=assumptions)


def choose_autocast(autocast: torch.dtype | None, device: torch.device) -> torch.dtype | None:
    if autocast is None and torch.is_autocast_enabled(device.type):
        autocast = torch.get_autocast_dtype(device.type)
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise bad_input(f"autocast is {autocast!r}", "give torch.bfloat16 or torch.float16")
    return autocast


def assemble(
    name: str,
    calls: list[Call],
    captured: list[CapturedLayer],
    data: Data,
    assumptions: list[Expr],
    eval_fault: Diagnostic | None,
) -> Model:
    _check_trainable(captured, calls[-1].layer)
    return Model(
        name=name,
        x=data.x,
        y=data.y,
        example_rows=data.rows,
        dims=tuple(data.dims.values()),
        assumptions=tuple(map(to_text, assumptions)),
        layers=tuple(captured),
        ties=tuple(_read_ties([each.layer for each in calls])),
        autocast=calls[0].autocast,
        eval_fault=eval_fault,
        device_type=calls[0].device.type,
    )


class _Reader:
    """Goes from layer to layer, with the sizes that all so far have accepted."""

    def __init__(
        self,
        layers: list[Layer],
        data: Data,
        device: torch.device,
        autocast: torch.dtype | None,
        max_rows: int,
    ) -> None:
        self.domain = data.domain()
        self.assumptions = data.assumptions
        self.calls: list[Call] = []
        self._trainable = {
            id(parameter): name
            for layer in layers
            for name, parameter in layer.named_parameters()
            if parameter.requires_grad
        }
        self._results: Results = {}
        self._data = data
        self._device = device
        self._autocast = autocast
        self._max_rows = max_rows
        self.signatures: list[Signature] = []
        self.surveys: list[Survey] = []
        self._known: Twins[tuple[Signature, Survey]] = Twins()

    def read(self, layer: Layer) -> None:
        inputs = self.signatures[-1].outputs if self.signatures else self._data.x
        target = self._data.y if layer.loss_fn else NOTHING
        own = set(map(id, layer.parameters()))
        containers = functools.cache(lambda: find_containers(layer))
        foreign = {key: name for key, name in self._trainable.items() if key not in own}
        call = Call(layer, inputs, target, False, self._device, self._autocast, containers, foreign)
        signature, survey = self._examine(replace(call, results=self._results))
        _check_outputs(layer, signature.outputs)
        survey.refuse_side_losses()
        if signature.row_limit is not None:
            self.assumptions.append(sympy.Le(ROWS, signature.row_limit))
            self.domain = self.domain.where(self.assumptions[-1])
        self.calls.append(replace(call, unpack=signature.unpack))
        self.signatures.append(signature)
        self.surveys.append(survey)
        self.domain = self.domain.where(signature.accepts)

    def _examine(self, call: Call) -> tuple[Signature, Survey]:
        setting = call.inputs, self.domain
        if known := self._known.find(call.layer, setting):
            signature, survey = known
            # A layer that looks like another leaves its results in containers of its own.
            if not survey.side_effects:
                return signature, replace(survey, call=replace(call, unpack=signature.unpack))
            return self._trace(call, signature)
        return self._known.trace(call.layer, setting, lambda: self._trace(call, None))

    def _trace(self, call: Call, signature: Signature | None) -> tuple[Signature, Survey]:
        typical = self._data.typical_point()
        survey = side_channels.survey(call, first_point(self.domain, typical) or typical)
        try:
            signature = signature or read_signature(call, self.domain, typical, self._max_rows)
        except Error:
            side_channels.explain_failure(survey, self.surveys)
            raise
        return signature, side_channels.complete(survey, signature)

    def declare(self) -> list[CapturedLayer]:
        return list(map(describe_layer, self.calls, self.signatures, range(len(self.calls))))

    @collecting_rarely()
    def read_again(self, model: Model, axes: Axes) -> Model:
        layers = [each.layer for each in self.calls]
        spread = spreading.spread_of(model, layers, axes, self._device)
        lengths = spreading.lengths_to_cut(model, layers, spread)
        conditions, assumptions = spreading.multiples(lengths, axes.tensor)
        domain = functools.reduce(Domain.where, conditions, self.domain)
        known: dict[Any, tuple[Signature, list[LayerCall], Any]] = {}
        captured: list[CapturedLayer] = []
        inputs, uses_groups = (
            self._data.x,
            bool(model._respreading and model._respreading.uses_groups),
        )
        for index, (first, call) in enumerate(zip(model.layers, self.calls, strict=True)):
            call = replace(call, inputs=inputs, foreign={}, results={})
            look = spread.look_of(call.layer.modules()), spread.handover.arriving
            key = id(self.signatures[index]), look, inputs
            if key not in known:
                call.containers()  # as the user wrote them, without all that the spread leads to
                with capturing(), spread.running(), spreading.blaming(call.layer, axes):
                    known[key] = (
                        *self._read_spread(call, domain, uses_groups),
                        spread.handover.leaving,
                    )
            signature, calls, spread.handover.arriving = known[key]
            with spread.running():
                again = describe_layer(call, signature, index)
            captured.append(spreading.as_spread(first, again, calls, spread))
            inputs = signature.outputs
        with spread.running():
            return spread_model(model, layers, captured, assumptions)

    def _read_spread(
        self, call: Call, domain: Domain, may_ask_mode: bool
    ) -> tuple[Signature, list[LayerCall]]:
        def read(call: Call) -> Signature:
            return read_signature(call, domain, self._data.typical_point(), self._max_rows)

        def in_eval_mode() -> list[LayerCall]:
            with in_mode([call.layer], False):
                return spreading.calls_of(read(replace(call, backward=False)))

        calls = spreading.calls_of(signature := read(call))
        return signature, spreading.with_eval_mode(calls, in_eval_mode) if may_ask_mode else calls


def describe_layer(call: Call, signature: Signature, index: int) -> CapturedLayer:
    reads = (*(call.inputs.types if index == 0 else ()), *call.target.types)
    parameters = call.layer.parameters()
    return CapturedLayer(
        name=call.layer.name,
        inputs=call.inputs.types if index > 0 else (),
        outputs=signature.outputs.types,
        reads=tuple(each.name for each in reads),
        trainable_bytes=_count_bytes([each for each in parameters if each.requires_grad]),
        weight_bytes=_count_bytes(parameters + call.layer.buffers()),
        layout=call.inputs.layout,
        unpack=call.unpack,
        accepts=signature.accepts,
        refusals=signature.refusals,
        row_limit=signature.row_limit,
        costs=signature.cost,
        counted=signature.cost,
        weights=Weights.of(call.layer),
        writes_input=signature.writes_input,
        recompute=isinstance(call.layer.module, Piece) and call.layer.module.recompute,
    )


def _count_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


def _check_outputs(layer: Layer, outputs: Values) -> None:
    if layer.loss_fn is None:
        if not outputs.types:
            raise bad_input("the layer returns no tensor", "return its output", layer.location)
    elif (
        outputs.layout != TENSOR
        or outputs.types[0].sizes
        or not outputs.types[0].dtype.is_floating_point
    ):
        raise bad_input(
            f"loss_fn returns {outputs}, and not one floating-point scalar tensor",
            "return one number for the batch, or (loss, metrics) with the metrics in a dict",
        )


def _check_trainable(layers: list[CapturedLayer], last: Layer) -> None:
    if any(each.trainable_bytes for each in layers) and not layers[-1].outputs[0].requires_grad:
        raise fault(
            "gradient-mismatch",
            "the loss does not depend on any trainable parameter, so nothing would train",
            "look for detach(), argmax() or torch.no_grad() on the way to the loss",
            last.location,
        )


def _read_ties(layers: list[Layer]) -> list[Tie]:
    ties = []
    for parameter, holders in shared_parameters(layers):
        name = next(n for n, each in layers[holders[0]].named_parameters() if each is parameter)
        check_sendable(parameter, f"the tied parameter `{name}`")
        sizes = tuple(map(sympy.Integer, parameter.shape))
        names = tuple(layers[index].name for index in holders)
        ties.append(Tie(names, TensorType(name, parameter.dtype, sizes, parameter.requires_grad)))
    return ties
