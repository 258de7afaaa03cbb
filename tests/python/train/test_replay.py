"""A recomputed layer sees what its first run saw, wherever that is kept, and changes nothing."""

import contextvars

import numpy as np
import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import Apply, X, Y, linear
from torch import nn

CALLS = 0
DEPTH = contextvars.ContextVar("depth", default=0)


def assert_as_one_process(make, steps=1):
    """`make` returns layers, a loss, and a function that gives their state."""
    torch.manual_seed(0)
    reference, loss_fn, state = make()
    for x, y in list(zip(X.split(4), Y.split(4), strict=True)) * steps:
        (loss_fn(reference(x), y) / 8).backward()
    expected = state()
    torch.manual_seed(0)
    layers, loss_fn, state = make()
    job = {"world_size": 1, "micro": 4, "accumulation": 8, "schedule": "gpipe", "recompute": True}
    plan = ppc.compile(ppc.capture(layers, loss_fn, (X, Y)), **job)
    with ppc.Pipeline(plan, layers, loss_fn) as pipe:
        for _ in range(steps):
            pipe.train_step(X, Y)
        gradients = [[each.grad for each in net.parameters()] for net in (layers, reference)]
        torch.testing.assert_close(*gradients)
    torch.testing.assert_close(state(), expected)


def test_globals_closures_and_class_attributes():
    def make():
        global CALLS
        CALLS, scale, total, counts = 0, 1.0, torch.ones(()), np.ones(1)
        DEPTH.set(0)

        class Shared:
            calls = 0

        def layer(x):
            global CALLS
            nonlocal scale
            CALLS += 1
            Shared.calls += 1
            counts[0] += 1
            DEPTH.set(DEPTH.get() + 1)
            if CALLS > 4:
                scale *= 0.9
            total.add_(x.detach().abs().mean())
            return (x * scale * total.clone() / CALLS + Shared.calls).sin() * (
                DEPTH.get() / counts[0]
            )

        layers = nn.Sequential(linear(), Apply(layer), linear())
        return layers, F.mse_loss, lambda: (CALLS, scale, total, Shared.calls, counts, DEPTH.get())

    assert_as_one_process(make, steps=2)


@pytest.mark.parametrize("entries", [0, 6000])
def test_a_loss_counts_its_rows_once(entries):
    def make():
        seen = {"rows": 0, "log": [0.0] * entries}

        def loss_fn(output, y):
            seen["rows"] += y.shape[0]
            seen["log"].append(output.detach().mean())
            return F.mse_loss(output, y)

        return nn.Sequential(linear(), linear()), loss_fn, lambda: seen

    assert_as_one_process(make)


class LateWriter(nn.Linear):
    def __init__(self, center):
        super().__init__(16, 16)
        self.center, self.calls = center, 0

    def forward(self, x):
        self.calls += 1
        x = x + self.center[0]
        if self.calls in (5, 6, 12):
            self.center.data.add_(1)
        return super().forward(x)


@pytest.mark.parametrize(
    "center",
    [
        lambda: torch.zeros(20_000, 16),
        lambda: torch.from_numpy(np.zeros((20_000, 16), np.float32)),
        lambda: nn.Parameter(torch.zeros(1, 16), requires_grad=False),
    ],
)
def test_a_late_write_to_a_large_or_frozen_tensor(center):
    def make():
        layers = nn.Sequential(LateWriter(center()), linear())
        return layers, F.mse_loss, lambda: layers[0].center

    assert_as_one_process(make, steps=2)
