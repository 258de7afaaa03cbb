"""Runs the layers of a split one after another on a batch, and notes their types."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ppc._base.layers import Layer, Piece, split_metrics
from ppc._base.values import Layout, check_sendable, flatten
from ppc._costs.costs import Meter, Usage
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

    @property
    def form(self) -> Any:
        return self.layout, [(len(each.shape), *each[1:]) for each in self.tensors]


class LayerFailedError(Exception):
    """Its cause says how."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.name)
        self.layer = layer


def rehearse(
    layers: list[Layer], x: Any, y: Any, device: torch.device, weights: list[torch.Tensor] | None
) -> list[Returned]:
    """Within `Study.without_weights`. Given the stand-ins for those, it counts the work too."""

    def on_device(path: Path, leaf: Any) -> Any:
        if is_large(leaf):
            return fake(leaf.shape, leaf.dtype, device)
        return hollow.with_values(leaf, device) if isinstance(leaf, torch.Tensor) else leaf

    results: list[Returned] = []
    known: dict[Any, tuple[Any, list[Returned]]] = {}  # Layers that are alike run once.
    value, target = mapped((x, y), on_device)
    for layer in layers:
        assert isinstance(layer.module, Piece)
        key = layer.module.likeness, layer.loss_fn is None, results[-1].tensors if results else ()
        if key not in known:
            try:
                known[key] = _run(layer, value, target, None if weights is None else Meter(weights))
            except Exception as error:
                raise LayerFailedError(layer) from error
        value, returned = known[key]
        results += returned
    return results


def _run(layer: Layer, value: Any, target: Any, meter: Meter | None) -> tuple[Any, list[Returned]]:
    layout, given = flatten(value, "the batch")
    inputs = [each.detach().requires_grad_(each.requires_grad).clone() for each in given]
    value, targets = layout.build(inputs), flatten(target, "y")[1] if layer.loss_fn else []

    def call() -> list[Any]:
        output = layer.module(value)
        return (
            [output, split_metrics(layer.loss_fn(output, target))[0]] if layer.loss_fn else [output]
        )

    usage = None
    if meter is None:
        outputs = call()
    else:
        with meter.counting(inputs, targets):
            outputs = call()
        usage = meter.finish(flatten(outputs[-1], "the output")[1], {}, backward=False)
    writes = any(each._version for each in inputs + targets)
    returned = []
    for output in outputs:
        layout, tensors = flatten(output, f"what `{layer.name}` passes on")
        for each in tensors:
            check_sendable(each, f"a tensor that `{layer.name}` passes on")
        seen = tuple(Seen(tuple(x.shape), x.dtype, x.requires_grad) for x in tensors)
        returned.append(Returned(layout, seen, writes, usage))
    return outputs[0], returned
