"""Cuts that would train another model are refused, and their near misses match one process."""

import copy

import ppc
import pytest
import ranks
import torch
import torch.nn.functional as F
from spread.test_own_collectives import JOB, STYLES, Block, assert_same_gradients, made
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

CUTS = {"*.up.weight": Shard(0), "*.up.bias": Shard(0), "*.down.weight": Shard(1)}
BY_SEQUENCE = {
    "0.up": ColwiseParallel(),
    "0.down": RowwiseParallel(output_layouts=Shard(1)),
    "2.up": ColwiseParallel(input_layouts=Shard(1)),
    "2.down": RowwiseParallel(),
}


class Mlp(Block):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.between = between

    def forward(self, x):
        return self.down(self.between(self.up(x)))


class SummedTwice(Block):
    def forward(self, x):
        return all_reduce(F.linear(self.up(x), self.down.weight), group=ppc.group("tensor"))


class Normed(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.norm, self.mlp, self.between = nn.LayerNorm(8), Mlp(), between

    def forward(self, x):
        return x + self.mlp(self.between(self.norm(x)))


class Stack(nn.Module):
    def __init__(self, block=Normed):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Experts(nn.Module):
    def __init__(self, weighing):
        super().__init__()
        self.weight, self.weighing = nn.Parameter(torch.randn(4, 8, 8) / 3), weighing

    def forward(self, tokens, indices, weights):
        results = torch.einsum("th,tkho->tko", tokens, self.weight[indices])
        return (results * self.weighing(weights)[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self, weighing=lambda x: x):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 4), Experts(weighing)

    def forward(self, x):
        weights, indices = self.gate(tokens := x.flatten(0, 1)).topk(2)
        return self.experts(tokens, indices, weights).view_as(x)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class ClampingByKeyword(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            torch.clamp(self.weight, -0.1, 0.1, out=self.weight)
        return super().forward(x)


def data(rows):
    return torch.randn(2, rows, 4, 8, generator=torch.Generator().manual_seed(1)).unbind()


def compiled(layers, cut, **settings):
    return ppc.compile(ppc.capture(layers, F.mse_loss, data(2), **cut), **JOB, **settings)


def of_mlps(blocks="*"):
    return {f"{blocks}.mlp.up": "colwise", f"{blocks}.mlp.down": "rowwise"}


def shifted(x):
    return x + F.pad(x, (0, 0, 1, -1))


def by_heads(x, *sizes):
    return x.unflatten(-1, sizes).softmax(-1).flatten(-2)


def rms_norm(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize(
    ("kinds", "tp_plan", "words"),
    [
        ([Block], None, "pass tp_plan="),
        ([Block], {"*.upp": "colwise"}, r"`\*\.up`"),
        ([Block], {"*.up": "columns"}, "colwise"),
        ([Block], {"*.up": "colwise"}, "as one rank of tensor 2"),
        ([Block], CUTS, "an output differs"),
        ([SummedTwice], CUTS, "would multiply it"),
        ([Normed], of_mlps() | {"*.norm": "replicated_with_grad_allreduce"}, "would multiply it"),
        ([Mlp, lambda: nn.LayerNorm(8), Mlp], BY_SEQUENCE, "gradient of `1.weight` differs"),
        ([lambda: Mlp(lambda x: x.softmax(-1))], STYLES, "`_softmax` mixes values"),
        ([lambda: Mlp(lambda x: torch.cat(x.chunk(2, -1)[::-1], -1))], STYLES, "`split` mixes"),
        ([lambda: Mlp(lambda x: by_heads(x, 2, -1))], STYLES, r"parts of \[3\]"),
        ([lambda: Mlp(rms_norm)], STYLES, "`mul` mixes values"),
    ],
)
def test_a_faulty_tp_plan(kinds, tp_plan, words):
    with pytest.raises(ppc.Error, match=words):
        compiled(made(*kinds), {"tp_plan": tp_plan}, tensor=2, pipeline=1, world_size=2)


def test_a_block_that_mixes_a_cut_sequence():
    cut = {"tp_plan": of_mlps("0.blocks.*"), "sequence_parallel": True}
    with pytest.raises(ppc.Error, match=r"(?s)mixes values.*leave out sequence_parallel"):
        compiled(made(lambda: Stack(lambda: Normed(shifted))), cut, tensor=2, world_size=2)


def test_experts_that_normalise_their_weights():
    layers = made(lambda: Mixture(lambda x: x.softmax(-1)))
    with pytest.raises(ppc.Error, match="normalise the weights"):
        compiled(layers, {"experts": ["*.experts"]}, expert=2, pipeline=1, world_size=2)


@pytest.mark.parametrize("kind", [Clamping, ClampingByKeyword])
def test_a_layer_that_writes_to_a_sharded_weight(kind):
    model = ppc.capture(made(lambda: kind(8, 8)), F.mse_loss, data(2))
    ppc.compile(model, **JOB, pipeline=1, world_size=2)
    with pytest.raises(ppc.Error, match="writes to one of its parameters"):
        ppc.compile(model, **JOB, pipeline=1, world_size=2, zero=1)


def near_misses(rank):
    norm = lambda: nn.LayerNorm(8)  # noqa: E731
    cases = [
        (
            [Mlp, norm, Mlp],
            {"tp_plan": BY_SEQUENCE | {"1": SequenceParallel(use_local_output=True)}},
            "tensor",
        ),
        ([Stack], {"tp_plan": of_mlps("0.blocks.[02]"), "sequence_parallel": True}, "tensor"),
        ([lambda: Mlp(lambda x: by_heads(x, -1, 6))], {"tp_plan": STYLES}, "tensor"),
        ([Mixture], {"experts": ["*.experts"]}, "expert"),
    ]
    x, y = data(4)
    for kinds, cut, axis in cases:
        reference = copy.deepcopy(layers := made(*kinds))
        F.mse_loss(reference(x), y).backward()
        own = slice(2 * rank, 2 * rank + 2) if axis == "expert" else slice(4)
        with ppc.Pipeline(
            compiled(layers, cut, pipeline=1, **{axis: 2}), layers, F.mse_loss
        ) as pipe:
            pipe.train_step(x[own], y[own])
            assert_same_gradients(pipe, reference)

    def replace(module, _):
        module.weight.data = module.weight.data.clamp(-0.1, 0.1)

    layers = made(lambda: nn.Linear(8, 8))
    with ppc.Pipeline(compiled(layers, {}, pipeline=1, zero=1), layers, F.mse_loss) as pipe:
        layers[0].register_forward_pre_hook(replace)
        with pytest.raises(ppc.Error, match=r"a layer gave `0\.weight` other memory"):
            pipe.train_step(x, y)


def test_near_misses_match_one_process():
    ranks.run(2, near_misses)
