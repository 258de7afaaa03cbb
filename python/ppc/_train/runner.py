"""A layer as the executor calls it: from flat lists of tensors to a flat list."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from ppc._base.errors import bad_input, fault
from ppc._base.executor import load_executor
from ppc._base.layers import Layer, OwnLoss, shared_parameters
from ppc._base.values import TENSOR, Layout, flatten, layout_from_names
from ppc._fakes.isolation import cached_fake
from ppc._loss.loss import Loss
from ppc._model.plan import Plan
from ppc._spread.spread import Spread
from ppc._train.replay import Replayer
from ppc._train.streams import LayerStreams

Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Interfaces:
    """How each layer is called, and the layout of `y`."""

    layouts: list[Layout]
    unpack: list[bool]
    target: Layout


def read_interfaces(plan: Plan, layers: list[Layer]) -> Interfaces:
    declared = plan._layers
    model = plan.model
    if len(layers) != len(declared) or (model and len(model.layers) != len(layers)):
        raise fault(
            "bad-partition",
            f"the plan has {len(declared)} layers, but {len(layers)} were given",
            "pass every rank all the layers that were captured; it keeps only its own",
        )
    if model:
        layouts = [each.layout for each in model.layers]
        return Interfaces(layouts, [each.unpack for each in model.layers], model.y.layout)
    data = [each.name for each in plan._proof.job.data]
    x, y = (
        [data[i] for i in layer.reads if data[i].partition(".")[0] == root]
        for layer, root in ((declared[0], "x"), (declared[-1], "y"))
    )
    inputs = ([each.name for each in layer.inputs] for layer in declared[1:])
    layouts = [layout_from_names(names) for names in (x, *inputs)]
    unpack = [layer.ways_to_call(each)[0] for layer, each in zip(layers, layouts, strict=True)]
    return Interfaces(layouts, unpack, layout_from_names(y))


def match_ties(plan: Plan, layers: list[Layer]) -> dict[nn.Parameter, int]:
    """A parameter that is shared without the plan's knowledge would train as two."""
    planned = dict(enumerate(map(tuple, plan._proof.ties)))
    ties = {}
    for parameter, holders in shared_parameters(layers):
        index = next((index for index, each in planned.items() if each == holders), None)
        if index is None:
            raise bad_input(
                f"layers {list(holders)} share a parameter, but the plan has no such tie",
                "tie the weights before ppc.capture",
            )
        ties[parameter] = index
        del planned[index]
    for holders in planned.values():
        raise bad_input(
            f"the plan ties a parameter of layers {list(holders)}, but they have none in common",
            "pass the layers as they were captured, or capture them again",
        )
    return ties


@dataclass(frozen=True)
class Parameter:
    name: str
    tensor: nn.Parameter
    tie: int | None
    sharded: bool = False
    expert: bool = False


def parameters_of(
    layer: Layer,
    ties: dict[nn.Parameter, int],
    spread: Spread,
    working: Callable[[nn.Parameter], nn.Parameter],
) -> list[Parameter]:
    names = {tensor: name for name, tensor in layer.named_parameters()}
    cuts = ((name, each, spread.cut_of(each)) for each, name in names.items())
    return [
        Parameter(name, working(each), ties.get(each), cut.dimension is not None, cut.is_expert)
        for name, each, cut in cuts
    ]


class Runner:
    def __init__(
        self,
        plan: Plan,
        layer: Layer,
        index: int,
        interfaces: Interfaces,
        parameters: list[Parameter],
        loss: Loss,
        streams: LayerStreams,
        spread: Spread,
    ) -> None:
        self.parameters = parameters
        # Those of a model that is cut get their values later.
        self.buffers = [] if plan._axes.cuts_parameters else list(dict.fromkeys(layer.buffers()))
        self.outputs: list[Any] | None = None  # Set to a list, it collects what the loss is given.
        self._layer = layer
        self._streams = streams
        self._spread = spread
        self._loss = loss
        self._is_first = index == 0
        self._layout = interfaces.layouts[index]
        self._unpack = interfaces.unpack[index]
        self._returns = TENSOR if layer.loss_fn else interfaces.layouts[index + 1]
        self._target = interfaces.target
        self._target_start = len(self._layout.names("x")) if self._is_first else 0
        self._replayer = Replayer(layer) if plan._layers[index].recompute else None
        self._owes_backward = plan._proof.job.layers_communicate
        self._is_filler = False
        self.writes_input = plan._writes_input(index)

    def forward(
        self,
        inputs: Tensors,
        data: Tensors,
        rows: int,
        real_rows: int,
        microbatch: int,
        replay: bool,
        is_filler: bool,
    ) -> Tensors:
        self._is_filler = is_filler
        if self._owes_backward:
            self._spread.mark_filler(is_filler)
        if self._streams.seeds:
            self._streams.before_layer()
        if self._replayer is None or not torch.is_grad_enabled():
            outputs = self._run(inputs, data, rows, real_rows, microbatch, replay)
        else:
            with (self._replayer.replay if replay else self._replayer.first_run)(microbatch):
                outputs = self._run(inputs, data, rows, real_rows, microbatch, replay)
        if self._streams.seeds:
            self._streams.after_layer()
        if FakeTensor in map(type, outputs):
            cached_fake().refuse(self._layer)
        return outputs

    def _run(
        self, inputs: Tensors, data: Tensors, rows: int, real_rows: int, index: int, replay: bool
    ) -> Tensors:
        given = data if self._is_first else inputs
        value = given[0] if self._layout is TENSOR else self._layout.build(given)
        output = self._layer.call(value, self._unpack)
        if self._layer.loss_fn is not None and self._is_filler:
            target = self._target.build(data[self._target_start :])
            output = self._loss.of_filler(output, target)
        elif self._layer.loss_fn is not None:
            target = self._target.build(data[self._target_start :])
            if real_rows < rows:
                if self._loss.looks_into_layers:
                    _check_no_totals(output, rows)
                output, target = (_without_padding(x, rows, real_rows) for x in (output, target))
            if self.outputs is not None:
                self.outputs.append(_copy_of(_as_returned(self._layer.loss_fn, output, target)))
            loss = self._loss(output, target, index, replay)
            output = _with_history(loss, output) if self._owes_backward else loss
        if self._returns is TENSOR and isinstance(output, torch.Tensor):
            return [output]
        return self._flatten(output)

    def _flatten(self, output: Any) -> Tensors:
        layout, tensors = flatten(output, f"the output of layer `{self._layer.name}`")
        if layout != self._returns and _outline(layout) != _outline(self._returns):
            raise fault(
                "arity-mismatch",
                f"the layer returned {_outline(layout)}, and not {_outline(self._returns)}",
                "return the same members and constants each time; give ppc.load_plan the model",
                self._layer.location,
            )
        return tensors


def _with_history(loss: Any, output: Any) -> Any:
    """A microbatch with no labels has a constant loss, but the plan has its backward calls."""
    if not isinstance(loss, torch.Tensor) or loss.requires_grad:
        return loss
    tensors = (each for each in flatten(output, "the last layer's output")[1] if each.requires_grad)
    return sum((each.reshape(-1)[:0].sum().to(loss.dtype) for each in tensors), loss)


def _outline(layout: Layout) -> list[str]:
    leaves = layout.named("output")
    return [name if leaf is torch.Tensor else f"{name} = {leaf!r}" for name, leaf in leaves]


def _as_returned(loss_fn: Any, output: Any, target: Any) -> Any:
    return loss_fn.model_output(output, target) if isinstance(loss_fn, OwnLoss) else output


def _copy_of(output: Any) -> Any:
    """The output may lie in a receive buffer, which a later microbatch reuses."""
    layout, tensors = flatten(output, "the last layer's output")
    return layout.build(each.clone() for each in tensors)


def _check_no_totals(output: Any, rows: int) -> None:
    tensors = flatten(output, "the last layer's output")[1]
    if any(each.requires_grad and each.shape[:1] != (rows,) for each in tensors):
        raise bad_input(
            "the layers give loss_fn a value of all its rows, which its padding has entered",
            'return a value for each row, or use "keep" for last_batch and eval_last_batch',
        )


def _without_padding(value: Any, rows: int, real_rows: int) -> Any:
    layout, tensors = flatten(value, "an argument of loss_fn")
    return layout.build(load_executor().without_padding(tensors, rows, real_rows))
