"""A plan runs only the model, the layers and the device that it was proved for."""

import json

import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import Apply, X, Y, capture, error_of, linear
from torch import nn

ALONE = {"world_size": 1, "micro": 8, "accumulation": 4, "memory_bytes": 10**6}


class Block(nn.Module):
    def __init__(self, width=8, copies=1, inplace=False):
        super().__init__()
        self.up, self.down = nn.Linear(16, width), nn.Linear(width, 16)
        self.copies, self.inplace = copies, inplace

    def forward(self, x):
        hidden = self.up(x.relu_() if self.inplace else x).repeat(self.copies, 1).tanh()
        return self.down(hidden[: x.shape[0]])


class Tempered(nn.Linear):
    def __init__(self, dropout=0.0, table=1):
        super().__init__(16, 16)
        self.dropout, self.temperature, self.steps = dropout, 1.0, 0
        self.register_buffer("table", torch.zeros(table, 16))

    def forward(self, x):
        self.steps += 1
        hidden = super().forward(x) / self.temperature + self.table[0]
        return F.dropout(hidden, self.dropout, self.training)


def tied():
    layers = [Block(), Block()]
    layers[1].up.weight = layers[0].up.weight
    return layers


def saved(path, *layers, **options):
    ppc.compile(capture(*layers, **options), **ALONE).save(path)
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("plans") / "plan.json", Block(), Block())


@pytest.fixture(scope="module")
def first_release(path):
    """The same plan, with only the fields that the format had at first."""
    plan = json.loads(path.read_text())
    del plan["model"]["capture"]
    for layer in plan["model"]["layers"]:
        del layer["module"], layer["cost"]["memory"]
        layer["cost"]["weight_grad_bytes"] = layer["cost"]["activation_bytes"]
    old = path.with_name("old.json")
    old.write_text(json.dumps(plan))
    return old


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: capture(Block()), "it has 2 layers"),
        (lambda: capture(Block(), Block(64)), "parameters take 8,512 bytes"),
        (lambda: capture(Block(), Block(copies=50)), "activation_bytes is"),
        (lambda: capture(Block(), Block(inplace=True)), "writes to its input"),
        (lambda: capture(*tied()), "the ties"),
        (lambda: capture(Block(), Block(), autocast=torch.bfloat16), "autocast bf16"),
        (lambda: capture(Block().requires_grad_(False), Block()), "the outputs are"),
        (lambda: capture(Block(), Block(), example=(X, Y.double())), "the data"),
    ],
)
def test_load_plan_refuses_another_model(path, make, text):
    error = error_of(ppc.load_plan, path, make())
    assert "the plan of another model" in str(error)
    assert text in str(error)


def test_load_plan_takes_the_same_model_with_other_times_or_settings(path, first_release):
    model = capture(Block(), Block(), profile=True)
    assert any("fits" in line for line in ppc.load_plan(path, model).proved)
    assert any("no transient" in line for line in ppc.load_plan(first_release, model).assumed)
    other = path.with_name("other.pb")
    plan = ppc.compile(model, **ALONE, optimizer_states=0, recompute=[1], last_batch="pad")
    plan.save(other)
    assert ppc.load_plan(other, model).digest == plan.digest


def test_a_plan_whose_types_carry_a_limit_loads_only_where_that_holds(tmp_path):
    """Captured plans of format version 1 have such shapes, and no `limits`."""
    path = tmp_path / "plan.json"

    def save(layer, last_batch):
        ppc.compile(capture(linear(), layer), **ALONE, last_batch=last_batch).save(path)
        plan = json.loads(path.read_text())
        plan["model"]["layers"][1].pop("limits", None)
        plan["model"]["layers"][1]["inputs"][0]["shape"][0] = "b > 0 ? b : 8"
        path.write_text(json.dumps(plan))

    def eight_rows(x):
        assert x.shape[0] == 8
        return x.relu()

    model = capture(linear(), eight_rows)
    save(eight_rows, "drop")
    assert ppc.load_plan(path, model).proved
    save(lambda x: x.relu(), "keep")
    assert "the sizes are limited to" in str(error_of(ppc.load_plan, path, model))


def test_a_pipeline_refuses_other_layers(path, first_release):
    model = capture(Block(), Block())
    plans = ppc.load_plan(path), ppc.load_plan(path, model), ppc.load_plan(first_release)
    for plan in (*plans, ppc.compile(model, **ALONE)):
        error = error_of(ppc.Pipeline, plan, [Block(), Block(4096)], F.mse_loss)
        assert "layer `1` with the loss is not the plan's" in str(error)
    frozen = ppc.compile(capture(Block(), Block().requires_grad_(False)), **ALONE)
    assert "it trains" in str(error_of(ppc.Pipeline, frozen, [Block(), Block()], F.mse_loss))


def test_a_larger_buffer_is_refused(tmp_path):
    path = saved(tmp_path / "plan.pb", Tempered(table=100))
    larger = Tempered(table=101)
    assert "buffers take 6,464 bytes" in str(error_of(ppc.load_plan, path, capture(larger)))
    for plan in ppc.load_plan(path), ppc.load_plan(path, capture(Tempered(table=99))):
        assert "the plan has 6,400" in str(error_of(ppc.Pipeline, plan, [larger], F.mse_loss))


def test_a_peak_from_a_file_is_checked_against_the_layers(tmp_path):
    x, y = torch.randn(2, 32, 4, 16)
    s = ppc.Dim("s", 1, 11, multiple_of=4)
    options = {"example": (x, y), "dynamic": {"x": {1: s}, "y": {1: s}}}
    plan = ppc.load_plan(saved(tmp_path / "plan.pb", Tempered(), Tempered(), **options))
    dropping = [Tempered(dropout=0.1).eval(), Tempered()]
    assert "layer `0` is not the plan's" in str(error_of(ppc.Pipeline, plan, dropping, F.mse_loss))
    assert not dropping[0].training
    dropping[0].bias.requires_grad_(False)
    assert "activation_bytes is" in str(error_of(ppc.Pipeline, plan, dropping, F.mse_loss))
    resumed = [Tempered(), Tempered()]
    resumed[0].temperature, resumed[0].steps = 0.5, 1000
    resumed[1].weight.requires_grad_(False)
    with ppc.Pipeline(plan, resumed, F.mse_loss) as pipe:
        resumed[1].temperature = 2.0
        expected = F.mse_loss(nn.Sequential(*resumed)(x), y).detach()
        torch.testing.assert_close(pipe.train_step(x, y), expected)


def test_the_file_keeps_autocast(tmp_path, path):
    layers = [Block(), Block()]
    file = saved(tmp_path / "plan.pb", *layers, loss_fn=F.l1_loss, autocast=torch.bfloat16)
    plan = ppc.load_plan(file)
    assert plan.autocast == torch.bfloat16
    # Against the float32 output, the loss is the mean size of the roundings, which cannot cancel.
    exact = nn.Sequential(*layers)(X).detach()
    with torch.autocast("cpu", torch.bfloat16):
        expected = F.l1_loss(nn.Sequential(*layers)(X), exact).detach()
    assert expected > 1e-5
    with ppc.Pipeline(plan, layers, F.l1_loss) as pipe:
        torch.testing.assert_close(pipe.train_step(X, exact), expected, rtol=0, atol=1e-6)
    with ppc.Pipeline(ppc.load_plan(path), layers, F.mse_loss) as pipe, torch.autocast("cpu"):
        assert "was captured with None" in str(error_of(pipe.train_step, X, Y))


def test_the_file_says_which_layers_get_copies(tmp_path, path, first_release):
    def copies_its_input(file):
        x, addresses, layers = X.clone(), [], [Block(), Block()]
        layers[0].register_forward_pre_hook(lambda _, given: addresses.append(given[0].data_ptr()))
        with ppc.Pipeline(ppc.load_plan(file), layers, F.mse_loss) as pipe:
            pipe.train_step(x, Y)
        return x.data_ptr() not in addresses

    assert not copies_its_input(path)
    assert copies_its_input(first_release)
    assert copies_its_input(saved(tmp_path / "plan.pb", Block(inplace=True), Block()))


def test_a_plan_is_for_one_kind_of_device(tmp_path, path, monkeypatch):
    layers = [Block(), Block()]
    (tmp_path / "cuda.json").write_text(path.read_text().replace('"cpu"', '"cuda"'))
    error = error_of(ppc.Pipeline, ppc.load_plan(tmp_path / "cuda.json"), layers, F.mse_loss)
    assert "captured for cuda, but the pipeline runs on cpu" in str(error)
    model = capture(*layers)
    assert "device cuda" in str(error_of(ppc.load_plan, tmp_path / "cuda.json", model))
    plans = ppc.load_plan(path), ppc.compile(model, **ALONE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    for plan in plans:
        error = error_of(ppc.Pipeline, plan, layers, F.mse_loss, device="cuda:0")
        assert "captured for cpu, but the pipeline runs on cuda" in str(error)


def test_padding_never_enters_batch_statistics(tmp_path):
    tracked = capture(linear(), nn.BatchNorm1d(16))
    for action in (
        lambda **job: ppc.compile(tracked, **job),
        lambda **job: tracked.save(tmp_path / "m.pb", **job),
    ):
        assert "statistics of layer `1`" in str(error_of(action, **ALONE, last_batch="pad"))
    assert ppc.compile(tracked, **ALONE, last_batch="drop", eval_last_batch="pad").proved
    untracked = capture(
        linear(),
        Apply(lambda x: x[:, :, None].expand(-1, -1, 2)),
        nn.BatchNorm1d(16, track_running_stats=False),
        Apply(lambda x: x[..., 0]),
    )
    error = error_of(ppc.compile, untracked, **ALONE, eval_last_batch="pad")
    assert 'eval_last_batch="pad", the padding would enter' in str(error)


def test_a_dataset_that_gives_no_microbatch_is_refused():
    error = error_of(ppc.compile, capture(linear()), **ALONE, samples=7, last_batch="drop")
    assert error.code == "batch-mismatch"
