"""Layers draw independent numbers from every global generator, and leave the trainer's alone."""

import random

import numpy as np
import ppc
import torch
import torch.nn.functional as F
from ranks import run
from torch import nn

DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "python": lambda: random.random(),
    "numpy": lambda: np.random.random(),
}
LOG = []


class Draws(nn.Linear):
    def __init__(self, index, kind):
        super().__init__(4, 4)
        self.index, self.kind = index, kind

    def forward(self, x):
        if not ppc.is_capturing():
            LOG.append((self.index, DRAWS[self.kind]()))
        return super().forward(x)


def start(kind, **settings):
    layers, x = [Draws(index, kind) for index in range(2)], torch.ones(4, 4)
    plan = ppc.compile(ppc.capture(layers, F.mse_loss, (x, x)), micro=2, accumulation=2, **settings)
    return ppc.Pipeline(plan, layers, F.mse_loss)


def step(pipe):
    LOG.clear()
    pipe.train_step(torch.ones(4, 4), torch.ones(4, 4))
    return set(LOG)


def seed_all():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)


def draws(rank):
    results = {}
    for kind in DRAWS:
        for settings in ({"pipeline": 1}, {"pipeline": 2, "recompute": True}):
            with start(kind, **settings) as pipe:
                seed_all()
                first = step(pipe)
                saved = torch.get_rng_state()
                second = step(pipe)
                after = [draw() for draw in DRAWS.values()]
            with start(kind, **settings) as resumed:
                torch.set_rng_state(saved)
                assert step(resumed) == second
            results[kind, settings["pipeline"]] = first | second, after
    return results


def test_streams_differ_by_layer_replica_and_step_but_not_by_split():
    first, second = run(2, draws)
    seed_all()
    untouched = [random.random(), np.random.random()]
    for kind in DRAWS:
        (replica_0, after), (replica_1, other_after) = first[kind, 1], second[kind, 1]
        assert len({number for _, number in replica_0 | replica_1}) == 16
        assert first[kind, 2][0] | second[kind, 2][0] == replica_0
        assert after == other_after == first[kind, 2][1] == second[kind, 2][1]
        assert after[1:] == untouched
