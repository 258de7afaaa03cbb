"""A backward pass that adds a gradient of its own is refused, and ordinary ones are not."""

import pytest
import torch
import torch.nn.functional as F
from capturing import Apply, capture, error_of, linear
from torch import nn
from torch.utils.checkpoint import checkpoint

SCALE = torch.tensor(1.0)


def function(backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, side):
            ctx.save_for_backward(hidden, side)
            return hidden.clone()

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Custom.apply


class Block(nn.Module):
    def __init__(self, attach):
        super().__init__()
        self.body, self.router, self.attach = linear(), linear(), attach

    def forward(self, x):
        return self.attach(self.body(x), self.router(x.detach()).square().mean())


def attach(gradient, hidden, side):
    return gradient, torch.ones_like(side) * SCALE


def needs_data(gradient, hidden, side):
    return torch.from_numpy(gradient.numpy()), None


def unless_it_is_one(gradient, hidden, side):
    total = gradient.sum()
    return hidden if torch.equal(total, torch.tensor(1.0)) else hidden * total, None


def filled(gradient, hidden, side):
    result = torch.empty_like(gradient)
    result[:, :8], result[:, 8:] = gradient[:, :8], 0
    return result, None


@pytest.mark.parametrize(
    "backward",
    [
        attach,
        lambda g, h, s: (g, g.new_ones(())),
        lambda g, h, s: (g, torch.tensor(0.01)),
        lambda g, h, s: (g, SCALE),
        lambda g, h, s: (g + 0.01, None),
        lambda g, h, s: (g.add(h.sign(), alpha=0.01), None),
        lambda g, h, s: (g.clone().add_(h), None),
        lambda g, h, s: (torch.where(h > 0, g, 0.01) * 2, None),
    ],
)
def test_a_gradient_of_its_own(backward):
    error = error_of(capture, linear(), Block(function(backward)), linear())
    assert "in layer `1`, `Custom.backward` gives a gradient that does not vanish" in str(error)
    assert "add it in loss_fn" in str(error)
    assert error.diagnostics[0].locations[0].file == __file__


def hooked(hook):
    def layer(x):
        x = x * 2
        x.register_hook(hook)
        return x

    return Apply(layer)


def test_a_hook():
    assert "a hook gives" in str(error_of(capture, linear(), hooked(lambda g: g + 0.01)))
    assert capture(linear(), hooked(lambda g: g.clamp(-1, 1)), hooked(lambda g: None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpoint(reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    assert "does not vanish" in str(error_of(capture, linear(), Checkpointed(function(attach))))
    assert capture(linear(), Checkpointed(lambda hidden, side: hidden.softmax(-1) + side))


def test_code_that_needs_data_hides_nothing():
    for opaque in (Block(function(needs_data)), hooked(lambda g: print(g.numpy()))):
        layer = nn.Sequential(Block(function(attach)), opaque)
        assert "does not vanish" in str(error_of(capture, linear(), layer))


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, h, s: (g, None),
        lambda g, h, s: (-0.5 * g, torch.zeros_like(s)),
        lambda g, h, s: (g.masked_fill(h.abs() > 1, 0), g.sum() + 0 * s),
        lambda g, h, s: (torch.where(h > 0, g, torch.zeros_like(g)), g.new_zeros(())),
        lambda g, h, s: (h * (g - (g * h).sum(-1, keepdim=True)), None),
        lambda g, h, s: (g / (g.norm() + 1e-6), None),
        lambda g, h, s: ((h.softmax(-1) - 1).mul_(g), None),
        lambda g, h, s: (h * g.sum().item(), None),
        needs_data,
        unless_it_is_one,
        filled,
    ],
)
def test_ordinary_functions(backward):
    assert capture(linear(), Block(function(backward)))


def test_the_remedy():
    def loss_fn(output, y):
        return F.mse_loss(output[0], y) + output[1]

    assert capture(Block(lambda *both: both), nn.Identity(), loss_fn=loss_fn)
