"""What capture has found out about each layer."""

from dataclasses import dataclass, field

import torch

from ppc._base import modes
from ppc._base.expressions import Expr
from ppc._base.layers import Layer
from ppc._base.spreading import LayerCall
from ppc._base.values import Layout, TensorType
from ppc._costs.costs import CostModel, EstimatedCost
from ppc._fakes.signature import Refusal
from ppc._model import sharding


@dataclass(frozen=True)
class Weights:
    """What a layer's parameters and normalisations are like, apart from their values."""

    parameter_bytes: int
    trainable_bytes: int
    buffer_bytes: int
    halves: tuple[int, ...]  # the bytes of each trainable parameter of 16 bits
    batch_statistics: frozenset[str]  # the phases in which it normalises over the rows
    recurrent: bool  # The real kernels of these layers are not those that fake tensors take.
    in_eval_mode: tuple[modes.InEvalMode, ...]
    each: tuple[sharding.Weight, ...]

    @classmethod
    def of(cls, layer: Layer) -> "Weights":
        sizes = {each: each.numel() * each.element_size() for each in layer.parameters()}
        trainable = {each: size for each, size in sizes.items() if each.requires_grad}
        phases = set()
        for module in layer.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                phases |= {"train"} if module.training else set()
                phases |= {"train", "eval"} if module.running_mean is None else set()
        return cls(
            sum(sizes.values()),
            sum(trainable.values()),
            sum(each.numel() * each.element_size() for each in layer.buffers()),
            tuple(size for each, size in trainable.items() if each.element_size() == 2),
            frozenset(phases),
            any(isinstance(module, torch.nn.RNNBase) for module in layer.modules()),
            modes.in_eval_mode(layer),
            tuple(map(sharding.Weight.of, sizes)),
        )


@dataclass(frozen=True)
class CapturedLayer:
    name: str
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    reads: tuple[str, ...]
    trainable_bytes: int
    weight_bytes: int  # of all its parameters and buffers

    layout: Layout = field(repr=False)  # of what it is called with
    unpack: bool = field(repr=False)
    accepts: Expr = field(repr=False)  # the sizes for which it works
    refusals: tuple[Refusal, ...] = field(repr=False)  # why it does not for the others
    row_limit: int | None = field(repr=False)
    costs: CostModel = field(repr=False)
    counted: EstimatedCost = field(repr=False)  # It gives the bytes, also where times are measured.
    weights: Weights = field(repr=False)
    writes_input: bool = field(repr=False)
    sampled: bool = field(default=False, repr=False)  # Its types were traced at a few sizes only.
    recompute: bool = field(default=False, repr=False)  # unless the setting of that name is given
    calls: tuple[LayerCall, ...] = field(default=(), repr=False)
    whole_inputs: tuple[TensorType, ...] = field(default=(), repr=False)  # where `inputs` are cut

    @property
    def eval_mode(self) -> list[str]:
        """The names of its modules that must stay in that mode."""
        return modes.that_must_stay(self.weights.in_eval_mode, self.counted.eval_kinds)


@dataclass(frozen=True)
class Tie:
    layers: tuple[str, ...]
    parameter: TensorType
