"""A step never runs a module in a mode that the proof does not cover."""

import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import JOB, Apply, X, Y, capture, error_of, linear
from ranks import outcomes
from torch import nn

ALONE = {"world_size": 1, "micro": 8, "accumulation": 4}


class SideLoss(nn.Linear):
    loss = 0.0

    def forward(self, x):
        hidden = super().forward(x)
        if self.training:
            self.loss = hidden.square().mean()
        return hidden


class Merging(nn.Linear):
    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)


def train_later(rank):
    layers = nn.Sequential(SideLoss(16, 16), linear()).eval()

    def loss_fn(output, y):
        return F.mse_loss(output, y) + layers[0].loss

    plan = ppc.compile(ppc.capture(layers, loss_fn, (X, Y)), **JOB)
    with ppc.Pipeline(plan, layers, loss_fn) as pipe:
        pipe.train().train_step(*torch.ones(2, 32, 16))


def test_all_ranks_refuse_to_train_what_was_captured_in_eval_mode():
    for failure in outcomes(2, train_later):
        assert "layer `0` was captured in eval mode" in failure.text
        assert "call train() before ppc.capture" in failure.text


@pytest.mark.parametrize("limit", [None, 10**6])
def test_the_file_keeps_the_modes(tmp_path, limit):
    layers = nn.Sequential(*(nn.Sequential(linear(), nn.Dropout()) for _ in range(3))).eval()
    ppc.compile(capture(*layers), **ALONE, memory_bytes=limit).save(tmp_path / "plan.pb")
    with ppc.Pipeline(ppc.load_plan(tmp_path / "plan.pb"), layers, F.mse_loss) as pipe:
        pipe.train_step(X, Y)
        layers[1].train()
        assert "`1` of layer `1` was captured in eval mode" in str(error_of(pipe.train_step, X, Y))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("kind", ["overrides train", "scripted", "asks the model"])
def test_a_mode_counts_however_it_is_read(kind):
    layers = nn.Sequential(linear())
    layers.append(
        {
            "overrides train": lambda: Merging(16, 16),
            "scripted": lambda: torch.jit.script(nn.Dropout()),
            "asks the model": lambda: Apply(lambda x: F.dropout(x, training=layers.training)),
        }[kind]()
    )
    plan = ppc.compile(capture(*layers.eval()), **ALONE)
    with ppc.Pipeline(plan, layers.train(), F.mse_loss) as pipe:
        assert "captured in eval mode" in str(error_of(pipe.train_step, X, Y))


def test_modules_that_never_read_their_mode_may_change_it():
    block = nn.Sequential(linear(), nn.BatchNorm1d(16), Apply(torch.tanh))
    layers = nn.Sequential(block, nn.LayerNorm(16)).eval()
    plan = ppc.compile(capture(*layers), **ALONE)
    expected = F.mse_loss(layers(X), Y).detach()
    with ppc.Pipeline(plan, layers, F.mse_loss) as pipe:
        pipe.train()
        block[1].eval()
        torch.testing.assert_close(pipe.train_step(X, Y), expected)
    assert "training" not in vars(nn.Module)
