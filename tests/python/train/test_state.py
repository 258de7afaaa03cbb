"""Layers with state, layers that write to their inputs, and batches that need care."""

import copy
from collections import deque

import numpy as np
import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import Apply
from ranks import assert_same_gradients, run
from test_pipeline import JOB, batch, blocks, pipeline
from torch import nn

ALONE = {"world_size": 1, "pipeline": 1}


def by_microbatch(reference, x, y, loss_fn=F.mse_loss):
    for part, target in zip(x.split(4), y.split(4), strict=True):
        (loss_fn(reference(part.clone()), target.clone()) * len(part) / len(x)).backward()


class Centers(nn.Linear):
    def __init__(self, rows):
        super().__init__(16, 16)
        self.register_buffer("center", torch.zeros(rows, 16))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.center.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x - self.center[0]) / self.calls


def recomputed_state(rank):
    def layers():
        torch.manual_seed(0)
        norm = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        return nn.Sequential(Centers(1), Centers(20_000), nn.BatchNorm1d(16), norm, nn.Tanh())

    ours, reference = layers(), layers()
    pipe = pipeline(ours, recompute=True, last_batch="drop", layers_per_stage=[4, 1])
    for step in range(2):
        pipe.train_step(*batch(seed=step))
        by_microbatch(reference, *batch(seed=step))
    if rank == 0:
        assert_same_gradients(pipe, reference)
        torch.testing.assert_close(pipe.state_dict(), reference.state_dict())
        assert ours[0].calls == 16


def test_a_recomputed_layer_changes_its_state_once():
    run(2, recomputed_state)


class Codebook(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.register_buffer("large", torch.zeros(20_000, 16))
        self.frozen = nn.Parameter(torch.zeros(1, 16), requires_grad=False)
        self.plain = torch.zeros(1, 16)
        self.history = deque([1.0], maxlen=3)
        self.generators = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, x):
        for each in (self.large, self.frozen, self.plain):
            x = x - each[0].clone()
            each.data.lerp_(x.detach().mean(0), 0.5)
        self.history.append(x.detach().abs().max())
        noise = torch.rand(16, generator=self.generators[0]) * self.generators[1].random()
        return super().forward(x / sum(self.history) + noise)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_recomputation_covers_state_of_every_kind():
    def layers():
        torch.manual_seed(0)
        return nn.Sequential(Codebook(), torch.jit.script(nn.BatchNorm1d(16)), nn.Linear(16, 16))

    ours, reference = layers(), layers()
    with pipeline(ours, **ALONE, recompute=True, last_batch="drop", schedule="gpipe") as pipe:
        pipe.train_step(*batch())
        by_microbatch(reference, *batch())
        assert_same_gradients(pipe, reference)
        torch.testing.assert_close(pipe.state_dict(), reference.state_dict())


def test_a_loaded_plan_lets_layers_write_to_their_inputs(tmp_path):
    layers, (x, y) = nn.Sequential(Apply(lambda x: x.div_(3)), nn.Linear(16, 16)), batch()
    reference = copy.deepcopy(layers)
    by_microbatch(reference, x, y)
    ppc.compile(ppc.capture(layers, F.mse_loss, (x, y)), **JOB | ALONE).save(tmp_path / "plan.pb")
    with ppc.Pipeline(ppc.load_plan(tmp_path / "plan.pb"), layers, F.mse_loss) as pipe:
        pipe.train_step(x, y)
        assert_same_gradients(pipe, reference)
    torch.testing.assert_close((x, y), batch())


def writes_in_place(rank):
    def layers():
        first, second = blocks(2)
        scale = Apply(lambda x: x.div_(3))
        return nn.Sequential(nn.Flatten(), scale, first[0], nn.ELU(inplace=True), second)

    def loss_fn(output, y):
        return F.mse_loss(output, y.clamp_(min=0))

    reference, (x, y) = layers(), batch()
    by_microbatch(reference, x, y, loss_fn)
    for recompute in (False, True):
        with pipeline(layers(), loss_fn, recompute=recompute, layers_per_stage=[3, 2]) as pipe:
            pipe.train_step(x, y)
            assert_same_gradients(pipe, reference)
    torch.testing.assert_close((x, y), batch())


def test_layers_that_write_to_their_inputs():
    run(2, writes_in_place)


def frozen_tie(rank):
    torch.manual_seed(rank)
    first, last = nn.Linear(16, 16), nn.Linear(16, 16)
    last.weight = first.weight.requires_grad_(False)
    pipeline([first, last]).train_step(*batch())
    return first.weight.tolist()


def test_a_frozen_tie_starts_equal():
    first, second = run(2, frozen_tie)
    assert first == second


def test_evaluation_counts_every_row_though_training_drops_some():
    layers, (x, y) = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)), batch(9)
    expected = copy.deepcopy(layers).eval()(x).detach()
    with pipeline(layers, **ALONE, last_batch="drop") as pipe:
        loss, outputs = pipe.eval_step(x, y, return_outputs=True)
        torch.testing.assert_close((loss, outputs), (F.mse_loss(expected, y), expected))
        torch.testing.assert_close(pipe.eval_step([x[:1]], [y[:1]]), F.mse_loss(expected[0], y[0]))
        with pytest.warns(UserWarning, match="left none of it"):
            pipe.train_step(x[:3], y[:3])


def test_padding_is_not_advised_for_batch_norm():
    model = ppc.capture([nn.Linear(16, 16), nn.BatchNorm1d(16)], F.mse_loss, batch())
    with pytest.raises(ppc.Error, match='last_batch="drop", or a narrower'):
        ppc.compile(model, **JOB | ALONE)
    with pytest.raises(ppc.Error, match="batch statistics of layer `1`"):
        ppc.compile(model, **JOB | ALONE, last_batch="pad")
