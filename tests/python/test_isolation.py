"""Capture leaves no fake tensor behind, and refuses layers that reach into each other."""

import functools
import types
from collections import OrderedDict, deque

import ppc
import pytest
import torch
import torch.nn.functional as F
from test_capture import Apply, X, Y, capture, error_of, linear
from torch import nn

TABLE = None


def table(width):
    return torch.arange(width).float()


def in_mapping(cache):
    return lambda width: cache[width] if width in cache else cache.setdefault(width, table(width))


def in_global(width):
    global TABLE
    TABLE = table(width) if TABLE is None else TABLE
    return TABLE


def in_closure():
    kept = None

    def get(width):
        nonlocal kept
        kept = table(width) if kept is None else kept
        return kept

    return get


def in_attribute(owner):
    def get(width):
        if not hasattr(owner, "table"):
            owner.table = table(width)
        return owner.table

    return get


class Helper:
    pass


@pytest.mark.parametrize(
    "get",
    [
        functools.lru_cache(table),
        functools.cache(table),
        in_mapping({}),
        in_mapping(OrderedDict()),
        in_global,
        in_closure(),
        in_attribute(Helper()),
        in_attribute(type("Shared", (), {})),
        in_attribute(types.SimpleNamespace()),
    ],
)
def test_a_cached_table(get):
    layers = [linear(), Apply(lambda x: x + get(16)), Apply(lambda x: x - 2 * get(16))]
    model = capture(*layers)
    with ppc.Pipeline(ppc.compile(model, world_size=1, micro=32), layers, F.mse_loss) as pipe:
        torch.testing.assert_close(pipe.train_step(X, Y), F.mse_loss(layers[0](X) - table(16), Y))


def test_a_cache_that_cannot_be_undone_is_named():
    class Slotted:
        __slots__ = ("table",)

    get = in_attribute(Slotted())
    assert "could not undo" in str(error_of(capture, linear(), lambda x: x + get(16)))


def test_metrics_are_left_as_they_were():
    losses, recent, totals = [1.0], deque([2.0]), {"sum": 0.0, "count": 0}

    def loss_fn(output, y):
        loss = F.mse_loss(output, y)
        losses.append(loss.detach())
        recent.append(loss.item())
        totals["sum"] += loss.detach()
        totals["count"] += 1
        return loss

    capture(linear(), loss_fn=loss_fn)
    assert (losses, list(recent), totals) == ([1.0], [2.0], {"sum": 0.0, "count": 0})


class Router(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.penalty = 0.0

    def forward(self, x):
        output = super().forward(x)
        self.penalty = output.square().mean()
        return output


def test_a_penalty_that_a_layer_keeps_for_the_loss():
    layers = [linear(), Router(), Router(), Router()]
    assert capture(*layers)
    assert capture(*layers, loss_fn=lambda output, y: output.mean() + layers[3].penalty)
    error = error_of(capture, *layers, loss_fn=lambda output, y: output.mean() + layers[2].penalty)
    assert "left by layer `2` in `penalty`" in str(error)
    assert error.diagnostics[0].locations[0].file == __file__
    assert [each.penalty for each in layers[1:]] == [0.0] * 3


def test_a_skip_connection_through_a_list():
    skips = []
    layers = [lambda x: skips.append(x) or x, linear(), lambda x: x + sum(skips)]
    assert "left by layer `0` in `skips`" in str(error_of(capture, *layers))
    assert skips == []


def test_statistics_that_all_layers_add_to():
    totals = {"mean": 0.0}

    def watch(x):
        totals["mean"] += x.detach().mean()
        return x

    assert capture(linear(), watch, linear(), watch)


def test_parameters_that_a_layer_does_not_hold():
    first, teacher = linear(), linear()
    error = error_of(capture, first, lambda x: F.linear(x, first.weight.detach()))
    assert "uses `0.weight`, which belongs to another layer" in str(error)
    assert "not among its parameters" in str(error_of(capture, first, lambda x: teacher(x)))
    assert capture(first, lambda x: x + teacher(x).detach())
