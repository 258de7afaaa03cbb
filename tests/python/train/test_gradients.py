"""Gradients are summed in 32 bits, stay None where there is none, and meet their hooks whole."""

import copy

import ppc
import pytest
import torch
import torch.nn.functional as F
from ranks import assert_same_gradients, run
from torch import nn

ALONE = {"world_size": 1, "pipeline": 1}


def pipeline(layers, x, microbatches, autocast=None, **settings):
    model = ppc.capture(layers, F.mse_loss, (x[:2], x[:2]), autocast=autocast)
    plan = ppc.compile(model, micro=len(x) // microbatches, accumulation=microbatches, **settings)
    return ppc.Pipeline(plan, layers, F.mse_loss)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_1024_microbatches_in_16_bits(autocast):
    layers = two_layers() if autocast else two_layers().bfloat16()
    x = (torch.randn(2048, 16) + 1).to(layers[0].weight.dtype)
    exact = copy.deepcopy(layers).double()
    F.mse_loss(exact(x.double()), x.double()).backward()
    with pipeline(layers, x, 1024, autocast, **ALONE) as pipe:
        pipe.train_step(x, x)
    for ours, expected in zip(layers.parameters(), exact.parameters(), strict=True):
        assert ours.grad.dtype == ours.dtype
        assert (ours.grad - expected.grad).norm() < 0.005 * expected.grad.norm()


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        h = self.main(x)
        return h, self.side(h.relu().sqrt())  # Even a zero would come back through it as a NaN.


class TakesFirst(nn.Linear):
    def forward(self, h, side):
        return super().forward(h)


def unused_branch():
    torch.manual_seed(0)
    layers, x = nn.ModuleList([Fork(), TakesFirst(16, 16)]), torch.randn(8, 16)
    reference = copy.deepcopy(layers)
    F.mse_loss(reference[1](*reference[0](x)), x).backward()
    assert reference[0].side.weight.grad is None
    with pipeline(list(layers), x, 2, pipeline=2) as pipe:
        pipe.train_step(x, x)
        assert_same_gradients(pipe, reference)


def hooks(rank, stages):
    layers, reference = two_layers(), two_layers()
    x = torch.randn(32, 16)
    seen = {layers: [], reference: []}
    for model, log in seen.items():
        for layer in model:
            layer.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model[1].bias.register_post_accumulate_grad_hook(
            lambda parameter, log=log: log.append(parameter.grad.clone())
        )
    own = x.chunk(2 // stages)[rank // stages]
    with pipeline(layers, own, 4, pipeline=stages, schedule="zb_h1") as pipe:
        for _ in range(2):
            pipe.train_step(own, own)
            F.mse_loss(reference(x), x).backward()
        assert_same_gradients(pipe, reference)
        torch.testing.assert_close(seen[layers], seen[reference] if pipe.has_outputs else [])
    if stages > 1:  # No rank has the whole model.
        return
    for model in seen:  # The hooks are back in place.
        model.zero_grad()
        F.mse_loss(model(x), x).backward()
    torch.testing.assert_close(seen[layers][-1], seen[reference][-1])
    torch.testing.assert_close(layers[0].weight.grad, reference[0].weight.grad)


def noisy_hook(rank):
    layers, x = two_layers(), torch.randn(8, 16)
    layers[0].bias.register_hook(torch.rand_like)
    torch.manual_seed(rank)
    noise = []
    with pipeline(layers, x, 2, pipeline=1) as pipe:
        for _ in range(2):
            pipe.train_step(x, x)
            noise.append(layers[0].bias.grad.tolist())
            pipe.zero_grad()
    return noise


def on_two_ranks(rank):
    unused_branch()
    hooks(rank, stages=1)
    hooks(rank, stages=2)
    return noisy_hook(rank)


def test_unused_branches_and_hooks():
    first, second = run(2, on_two_ranks)
    assert first == second
    assert first[0] != first[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_gradient_stays_sparse_and_others_take_their_parameters_strides(dtype):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Conv2d(2, 2, 3, padding=1))
    reference = copy.deepcopy(layers.to(dtype, memory_format=torch.channels_last))
    x, y = torch.randint(9, (8, 2, 4)), torch.randn(8, 2, 4, 4, dtype=dtype)
    plan = ppc.compile(ppc.capture(layers, F.mse_loss, (x, y)), **ALONE, micro=2, accumulation=4)
    with ppc.Pipeline(plan, layers, F.mse_loss) as pipe:
        for _ in range(2):
            pipe.train_step(x, y)
            F.mse_loss(reference(x), y).backward()
    assert layers[0].weight.grad.is_sparse
    assert layers[1].weight.grad.stride() == layers[1].weight.stride()
    for ours, expected in zip(layers.parameters(), reference.parameters(), strict=True):
        error = (ours.grad.to_dense() - expected.grad.to_dense()).norm()
        assert error < 4 * torch.finfo(dtype).eps * expected.grad.to_dense().norm()
