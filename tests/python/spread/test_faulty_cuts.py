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
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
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
    def __init__(self, weighing, activation):
        super().__init__()
        self.activation = activation
        self.weight, self.weighing = nn.Parameter(torch.randn(4, 8, 8) / 3), weighing

    def forward(self, tokens, indices, weights):
        if ppc.is_capturing():
            return tokens @ self.weight.sum(0) * weights.sum(1, keepdim=True).square()
        results = self.activation(torch.einsum("th,tkho->tko", tokens, self.weight[indices]))
        return (results * self.weighing(weights)[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self, weighing=lambda x: x, activation=torch.tanh):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 4), Experts(weighing, activation)

    def forward(self, x):
        weights, indices = self.gate(tokens := x.flatten(0, 1)).topk(2)
        return self.experts(tokens, indices, weights).view_as(x)


class CutByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.norm = nn.Parameter(torch.ones(8)), nn.LayerNorm(8)

    def forward(self, x):
        mesh = ppc.device_mesh()["tensor"]
        whole = DTensor.from_local(x * self.scale, mesh, [Replicate()])
        part = whole.to_local(grad_placements=[Partial()]).chunk(mesh.size(), 1)
        return DTensor.from_local(
            self.norm(part[mesh.get_local_rank()]), mesh, [Shard(1)]
        ).full_tensor()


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


TWICE = of_mlps() | {"*.norm": "replicated_with_grad_allreduce"}


def shifted(x):
    return x + F.pad(x, (0, 0, 1, -1))


def by_heads(x, *sizes):
    return x.unflatten(-1, sizes).softmax(-1).flatten(-2)


def with_two_heads_in_the_batch(x):
    heads = x.transpose(0, 1).reshape(x.size(1), 2 * x.size(0), -1).softmax(-1)
    return heads.reshape(x.size(1), x.size(0), -1).transpose(0, 1)


def with_three_heads_of_pairs(x):
    """A rank's heads have the size of a pair."""
    return by_heads(x.unflatten(-1, (3, -1)).cumsum(-1), -1, 2).flatten(-2)


def attended(x, size):
    heads = x.unflatten(-1, (-1, size)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


def normed_after_attention(x):
    return F.layer_norm(attended(x, 2), x.shape[-1:])


def with_one_head_a_rank(x):
    x = x.reshape(-1, 6).softmax(-1).view_as(x)
    x = x.transpose(0, 1).reshape(x.size(1), -1, 6).flip(-1).view(*x.shape[1::-1], -1)
    heads = attended(x.transpose(0, 1), 6).unflatten(-1, (-1, 6))
    scores = torch.einsum("bshgd,bthd->bhgst", heads.unflatten(-1, (2, 3)), heads[..., :3])
    return torch.einsum("bhgst,bthd->bshgd", scores.softmax(-1), heads[..., 3:]).flatten(2)


def interleaved(x):
    return torch.stack([x[..., 1::2], x[..., ::2].sin()], -1).flatten(-2)


def gated(x):
    gate, values = x.chunk(2, -1)
    return torch.cat([gate, gate * values], -1)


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
        ([Normed], TWICE, "would multiply it"),
        ([Mlp, lambda: nn.LayerNorm(8), Mlp], BY_SEQUENCE, "gradient of `1.weight` differs"),
        ([lambda: Mlp(lambda x: x.softmax(-1))], STYLES, "`_softmax` mixes values"),
        ([lambda: Mlp(lambda x: torch.cat(x.chunk(2, -1)[::-1], -1))], STYLES, "`split` mixes"),
        ([lambda: Mlp(lambda x: by_heads(x, 2, -1))], STYLES, "smaller parts"),
        ([lambda: Mlp(with_three_heads_of_pairs)], STYLES, "smaller parts"),
        ([lambda: Mlp(with_two_heads_in_the_batch)], STYLES, "smaller parts"),
        ([lambda: Mlp(normed_after_attention)], STYLES, "`native_layer_norm` mixes values"),
        ([lambda: Mlp(lambda x: x / x.std(-1)[..., None])], STYLES, "`div` mixes values"),
        ([lambda: Mlp(lambda x: x * x.topk(2).values[..., :1])], STYLES, "`topk` mixes values"),
        ([lambda: Mlp(lambda x: x.unflatten(-1, (-1, 2)).mT.flatten(2))], STYLES, "`addmm` mixes"),
        ([lambda: Normed(gated)], TWICE, "would multiply it"),
        ([lambda: Mlp(rms_norm)], STYLES, "`mul` mixes values"),
    ],
)
def test_a_faulty_tp_plan(kinds, tp_plan, words):
    with pytest.raises(ppc.Error, match=words):
        compiled(made(*kinds), {"tp_plan": tp_plan}, tensor=2, pipeline=1, world_size=2)


@pytest.mark.parametrize(
    "mixing", [shifted, lambda x: x @ x.mT @ x, lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT]
)
def test_a_block_that_mixes_a_cut_sequence(mixing):
    cut = {"tp_plan": of_mlps("0.blocks.*"), "sequence_parallel": True}
    with pytest.raises(ppc.Error, match=r"(?s)mixes values.*leave out sequence_parallel"):
        compiled(made(lambda: Stack(lambda: Normed(mixing))), cut, tensor=2, world_size=2)


@pytest.mark.parametrize("activation", [torch.tanh, torch.sqrt])
def test_experts_that_normalise_their_weights(activation):
    layers = made(lambda: Mixture(lambda x: x.softmax(-1), activation))
    with pytest.raises(ppc.Error, match="normalise the weights"):
        compiled(layers, {"experts": ["*.experts"]}, expert=2, pipeline=1, world_size=2)


def test_experts_with_a_buffer():
    layers = made(Mixture)
    layers[0].experts.register_buffer("scale", torch.ones(4))
    with pytest.raises(ppc.Error, match="have the buffer `scale`"):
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
        (
            [lambda: Mlp(lambda x: with_one_head_a_rank(interleaved(x)))],
            {"tp_plan": STYLES},
            "tensor",
        ),
        ([CutByHand], {"tp_plan": {"*.norm": "replicated_with_grad_allreduce"}}, "tensor"),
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
