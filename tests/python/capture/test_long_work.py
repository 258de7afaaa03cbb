"""Long captures show their progress, and what shortens them changes no result."""

import itertools
from types import SimpleNamespace

import pytest
from capturing import SEQUENCES, capture, linear, mean
from ppc._base import progress
from ppc._fakes import recall
from torch import nn


@pytest.mark.parametrize(("rank", "seconds", "lines"), [("0", 1, 3), ("0", 0, 0), ("1", 1, 0)])
def test_only_long_work_on_the_first_rank_is_reported(monkeypatch, capsys, rank, seconds, lines):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setenv("RANK", rank)
    with progress.progress("capturing", 12) as report:
        for done in range(12):
            report(done, f"part {done}")
            clock.now += seconds
    assert (
        capsys.readouterr().err.splitlines()
        == [
            "ppc: capturing: 5 of 12 (at part 5), 5 s",
            "ppc: capturing: 10 of 12 (at part 10), 10 s",
            "ppc: capturing: done, 12 s",
        ][:lines]
    )


def test_repeated_results_are_those_of_the_kernels(monkeypatch):
    def read():
        blocks = [
            nn.Sequential(nn.Linear(16, 32), activation, nn.Linear(32, 16), nn.LayerNorm(16))
            for activation in (nn.GELU(), nn.Softmax(1))
        ]
        cuts = [lambda x: x[:, :7] * 2, lambda x: x[:, :7] * 3]
        layers = itertools.chain(*zip(blocks, cuts, strict=True))
        model = capture(*layers, linear(), loss_fn=mean, **SEQUENCES)
        return str(model), model.costs(1), model.costs(8)

    repeated = read()
    monkeypatch.setattr(recall, "_is_repeatable", lambda operation: False)
    assert read() == repeated
