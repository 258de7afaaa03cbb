"""Runs the layers of a split one after another on a batch, and notes their types."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ppc._base.errors import Error, bad_input
from ppc._base.layers import Layer, Piece, split_metrics
from ppc._base.spreading import Handover, present_spread
from ppc._base.values import Layout, check_sendable, flatten
from ppc._costs.costs import Meter, Usage
from ppc._fakes.stand_ins import StandIns
from ppc._split import hollow
from ppc._split.quick_fakes import fake
from ppc._split.structures import Path, mapped
from ppc._split.study import is_large


class Seen(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True)
class Returned:
    """What a layer returned; or after the last layer, the loss."""

    layout: Layout
    tensors: tuple[Seen, ...]
    writes_input: bool
    usage: Usage | None
    attended: frozenset[int]  # as in `MadeUpValues`

    @property
    def form(self) -> Any:
        return self.layout, [(len(each.shape), *each[1:]) for each in self.tensors]


class LayerFailedError(Exception):
    """Its cause says how."""

    def __init__(self, layer: Layer, before: list[Returned]) -> None:
        super().__init__(layer.name)
        self.layer, self.before = layer, before


def unknown_size(name: str) -> Error:
    return bad_input(
        f"a size of what `{name}` passes on does not follow from the sizes of the batch, so the "
        "next rank cannot know it",
        "pad it to a fixed size; or name larger blocks with blocks=",
    )


class Rehearsals:
    """They take place within `Study.without_weights`, which gives `weights` and `made_up`."""

    def __init__(
        self,
        layers: list[Layer],
        device: torch.device,
        weights: StandIns,
        made_up: hollow.MadeUpValues,
    ) -> None:
        self._layers, self._device, self._weights, self._made_up = layers, device, weights, made_up

    def run(self, x: Any, y: Any, counts_work: bool, backward: bool = False) -> list[Returned]:
        results: list[Returned] = []
        known: dict[Any, tuple[Any, list[Returned], Any]] = {}  # Layers that are alike run once.
        value, target = mapped((x, y), self._on_device)
        handover = spread.handover if (spread := present_spread()) else Handover()
        handover.arriving = ()
        for layer in self._layers:
            assert isinstance(layer.module, Piece)
            given = results[-1].tensors if results else ()
            look = spread and spread.look_of(layer.modules()), handover.arriving
            if (key := (layer.module.likeness, look, layer.loss_fn is None, given)) not in known:
                try:
                    meter = (
                        Meter(self._weights.tensors, self._weights.parameters)
                        if counts_work
                        else None
                    )
                    ran = _run(layer, value, target, meter, self._made_up, backward)
                    known[key] = *ran, handover.leaving
                except Exception as error:
                    raise LayerFailedError(layer, results) from error
            value, returned, handover.arriving = known[key]
            results += returned
        return results

    def refuse_sizes_from_values(self, x: Any, y: Any, seen: list[Returned]) -> None:
        """`seen` is what that batch has just given."""
        for between in hollow.OTHER_RANGES if self._made_up.has_made_up else ():
            self._made_up.range = between
            try:
                again = self.run(x, y, counts_work=False)
            except LayerFailedError as error:  # These values may not suit that layer.
                again = error.before
            for layer, one, other in zip(self._layers, seen, again, strict=False):
                if one.tensors != other.tensors:
                    raise unknown_size(layer.name)
        self._made_up.range = hollow.UNIT

    def _on_device(self, path: Path, leaf: Any) -> Any:
        if is_large(leaf):
            return fake(leaf.shape, leaf.dtype, self._device)
        return hollow.with_values(leaf, self._device) if isinstance(leaf, torch.Tensor) else leaf


def _run(
    layer: Layer,
    value: Any,
    target: Any,
    meter: Meter | None,
    made_up: hollow.MadeUpValues,
    backward: bool,
) -> tuple[Any, list[Returned]]:
    layout, given = flatten(value, "the batch")
    inputs = [each.detach().requires_grad_(each.requires_grad).clone() for each in given]
    value, targets = layout.build(inputs), flatten(target, "y")[1] if layer.loss_fn else []

    def call() -> list[Any]:
        output = layer.module(value)
        return (
            [output, split_metrics(layer.loss_fn(output, target))[0]] if layer.loss_fn else [output]
        )

    usage, made_up.attended = None, set()
    if meter is None:
        outputs = call()
    else:
        with meter.counting(inputs, targets):
            outputs = call()
        usage = meter.finish(flatten(outputs[-1], "the output")[1], {}, backward)
    writes = any(each._version for each in inputs + targets)
    returned = []
    for output in outputs:
        layout, tensors = flatten(output, f"what `{layer.name}` passes on")
        for each in tensors:
            check_sendable(each, f"a tensor that `{layer.name}` passes on")
        seen = tuple(Seen(tuple(x.shape), x.dtype, x.requires_grad) for x in tensors)
        returned.append(Returned(layout, seen, writes, usage, frozenset(made_up.attended)))
    return outputs[0], returned
