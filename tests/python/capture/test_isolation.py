"""Capture leaves no fake tensor behind, and refuses layers that reach into each other."""

import dataclasses
import functools
import queue
import random
import types
from collections import OrderedDict, defaultdict, deque, namedtuple

import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import Apply, X, Y, capture, error_of, linear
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
        in_attribute(type("Slotted", (), {"__slots__": ("table",)})()),
    ],
)
def test_a_cached_table(get):
    layers = [linear(), Apply(lambda x: x + get(16)), Apply(lambda x: x - 2 * get(16))]
    model = capture(*layers)
    with ppc.Pipeline(ppc.compile(model, world_size=1, micro=32), layers, F.mse_loss) as pipe:
        torch.testing.assert_close(pipe.train_step(X, Y), F.mse_loss(layers[0](X) - table(16), Y))


def test_a_cache_that_cannot_be_undone_is_named():
    kept = queue.SimpleQueue()

    def get(width):
        found = table(width) if kept.empty() else kept.get()
        kept.put(found)
        return found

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


@dataclasses.dataclass(slots=True)
class Slots:
    aux: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [
        Slots,
        dataclasses.make_dataclass("Frozen", ["aux"], frozen=True, namespace={"__module__": "u"}),
        namedtuple("Named", "aux"),
        lambda aux: types.SimpleNamespace(aux=aux),
        lambda aux: OrderedDict(aux=aux),
    ],
)
def test_a_penalty_inside_an_object(wrap):
    kept = []

    def loss_fn(output, y):
        penalties = (each["aux"] if isinstance(each, dict) else each.aux for each in kept)
        return output.mean() + sum(penalties)

    layers = [linear(), lambda x: kept.append(wrap(x.mean())) or x, linear()]
    assert "left by layer `1` in `kept`" in str(error_of(capture, *layers, loss_fn=loss_fn))


class Keeper(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.losses = {"aux": torch.zeros(())}
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("updated", torch.zeros(()))

    def forward(self, x):
        output = super().forward(x)
        self.losses["aux"] = self.replaced = output.mean()
        self.updated += output.detach().std()
        return output


@pytest.mark.parametrize("name", ["aux", "replaced", "updated"])
def test_a_value_kept_where_a_tensor_was_before(name):
    keeper = Keeper()

    def loss_fn(output, y):
        return output.mean() * (keeper.losses["aux"] if name == "aux" else getattr(keeper, name))

    assert capture(keeper, linear())
    assert f"layer `0` in `{name}`" in str(error_of(capture, keeper, linear(), loss_fn=loss_fn))


def test_a_penalty_added_in_place_to_a_shared_tensor():
    total = torch.zeros(())
    error = error_of(capture, linear(), lambda x: (total.add_(x.mean()), x)[1])
    assert "values that carry a gradient" in str(error)
    assert not total.requires_grad


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.detach().std(),
        lambda x: x.std().item(),
        lambda x: torch.rand(()),
        lambda x: random.random(),
        lambda x: table(16),
    ],
)
@pytest.mark.parametrize("initial", [1.0, None])
def test_a_scale_that_one_layer_sets_for_another(compute, initial):
    shared = types.SimpleNamespace(scale=initial)

    def write(x):
        shared.scale = compute(x)
        return x

    assert capture(linear(), write, lambda x: (str(type(shared.scale)), x)[1])
    error = error_of(capture, linear(), write, lambda x: x * shared.scale)
    assert "left by layer `1` in `scale`" in str(error)


def test_a_table_with_rows_that_each_layer_builds():
    shared = types.SimpleNamespace(ones=None)

    def scale(x):
        if shared.ones is None or shared.ones.shape != x.shape:
            shared.ones = torch.ones_like(x)
        return x * shared.ones

    assert capture(linear(), scale, linear(), scale)


def test_a_reader_on_either_side_of_the_writer():
    shared = types.SimpleNamespace(memory=None)

    def read(x):
        return x if shared.memory is None else x + shared.memory

    layers = [linear(), read, lambda x: setattr(shared, "memory", x) or x, read, linear()]
    assert "uses a value that was left by layer `2`" in str(error_of(capture, *layers))


class Helped(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.state = Helper()
        self.state.ready, self.state.mean = False, torch.zeros(16)
        self.counts = defaultdict(int, calls=torch.zeros(()))
        self.generators = random.Random(0), torch.Generator().manual_seed(0)

    def forward(self, x):
        self.state.ready = True
        self.state.mean.lerp_(x.detach().mean(0), 0.5)
        self.counts["calls"] += 1
        noise = self.generators[0].random() * torch.rand(16, generator=self.generators[1])
        return super().forward(x + noise)


@pytest.mark.parametrize("profile", [False, True])
def test_helper_objects_are_left_as_they_were(profile):
    layer, fresh, log = Helped(), Helped(), []

    def loss_fn(output, y):
        log.append(output.mean().item())
        return F.mse_loss(output, y)

    ppc.capture([layer, linear()], loss_fn, (X[:2], Y[:2]), profile=profile)
    assert not (layer.state.ready or layer.state.mean.any() or layer.counts["calls"] or log)
    assert layer.generators[0].getstate() == fresh.generators[0].getstate()
    assert layer.generators[1].get_state().equal(fresh.generators[1].get_state())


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
    error = error_of(capture, first, lambda x: x + torch.zeros((), requires_grad=True))
    assert "without requires_grad=True" in str(error)
