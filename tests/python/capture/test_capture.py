"""What capture reads from ordinary modules, and the faults that it lets the verifier find."""

import copy
from dataclasses import dataclass

import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import JOB, SEQUENCES, Apply, S, X, Y, capture, error_of, linear, mean
from torch import nn


def test_rows_and_named_dimensions_are_symbolic():
    model = capture(linear(), lambda x: x.flatten(0, 1), linear(), loss_fn=mean, **SEQUENCES)
    assert [str(layer.outputs[0]) for layer in model.layers] == [
        "f32[b, s, 16]",
        "f32[b * s, 16]",
        "f32[]",
    ]
    assert ppc.compile(model, **JOB).proved


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, ::2],
        lambda x: x[:, 1:],
        lambda x: x[:, :7],
        lambda x: torch.cat([x, x[:, -1:]], dim=1),
        lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4)),
        lambda x: x[:, :5] if x.shape[1] > 20 else x,
        lambda x: x @ x.transpose(1, 2),
        lambda x: F.avg_pool1d(x.transpose(1, 2), 3, 2, 1),
    ],
)
def test_declared_sizes_are_the_real_ones_everywhere(function):
    model = capture(function, nn.Identity(), loss_fn=mean, **SEQUENCES)
    sizes = model.layers[0].outputs[0].sizes
    for b, s in [(b, s) for b in (1, 2, 5) for s in (*range(1, 24), 128)]:
        declared = [ppc._base.expressions.evaluate(size, {"b": b, "s": s}) for size in sizes]
        assert declared == list(function(torch.zeros(b, s, 16)).shape), (b, s)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(8, 16))

    def forward(self, x):
        return x + self.state


def asserts_eight(x):
    assert x.size(0) == 8
    return x


FIXED = {
    "view": lambda x: x.view(8, 4, 4).flatten(1),
    "assert": asserts_eight,
    "buffer": Stateful(),
    "cat": lambda x: torch.cat([x[:, :8], torch.ones(8, 8)], dim=1),
}


@pytest.mark.parametrize("kind", FIXED)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_layer_for_one_batch_size_fails_on_the_short_batch(kind, position):
    layers = [linear(), linear()]
    layers.insert(position, FIXED[kind])
    model = capture(*layers)
    assert "only where" in str(model).splitlines()[1 + position]

    error = error_of(ppc.compile, model, **JOB, samples=100)
    assert error.code == "shape-mismatch"
    assert error.diagnostics[0].witness == {"b": 4, "step": 4, "microbatch": 0}
    assert f"layer `{position}` does not work then" in str(error)
    assert error.diagnostics[0].locations[0].file == __file__
    for remedy in ({"samples": 96}, {"last_batch": "drop"}, {"last_batch": "pad"}):
        assert ppc.compile(model, **JOB, **remedy).proved
    assert error_of(ppc.compile, model, **JOB | {"micro": 4}, last_batch="drop")
    assert error_of(ppc.compile, model, **JOB, last_batch="drop", eval_micro=4)


@pytest.mark.parametrize(
    ("layers", "rows"),
    [
        ([linear(), nn.BatchNorm1d(16), linear()], 1),
        ([linear(), lambda x: x.squeeze(), linear()], 1),
        ([linear(), lambda x: x.view(-1, 32).view(-1, 16), linear()], 1),
        ([linear(), lambda x: x.view(8, -1), linear()], 1),
        ([asserts_eight, asserts_eight, linear()], 1),
        ([linear(), lambda x: x if x.shape[0] != 5 else x.double(), linear()], 5),
    ],
)
def test_other_limits_on_the_rows_are_found(layers, rows):
    model = capture(*layers)
    error = error_of(ppc.compile, model, **JOB)
    assert (error.code, error.diagnostics[0].witness["b"]) == ("shape-mismatch", rows)
    assert ppc.compile(model, **JOB, last_batch="drop").proved


def test_limits_in_the_loss_or_in_a_lone_layer_are_found():
    def loss_fn(output, y):
        return F.mse_loss(output, y.view(8, 16))

    assert error_of(ppc.compile, capture(linear(), linear(), loss_fn=loss_fn), **JOB)
    alone = capture(asserts_eight)
    assert "AssertionError" in str(error_of(ppc.compile, alone, world_size=1, micro=8))
    assert ppc.compile(alone, world_size=1, micro=8, last_batch="drop").proved


def test_limits_on_a_named_dimension():
    def pairs(x):
        return x.view(x.shape[0], x.shape[1] // 2, 32)

    error = error_of(ppc.compile, capture(linear(), pairs, loss_fn=mean, **SEQUENCES), **JOB)
    assert error.diagnostics[0].witness["s"] % 2 == 1
    even = {**SEQUENCES, "dynamic": {"x": {1: ppc.Dim("s", 2, 128, multiple_of=2)}}}
    assert ppc.compile(capture(linear(), pairs, loss_fn=mean, **even), **JOB).proved

    table = torch.zeros(100, 16)
    model = capture(linear(), lambda x: x + table[: x.shape[1]], loss_fn=mean, **SEQUENCES)
    assert error_of(ppc.compile, model, **JOB).diagnostics[0].witness["s"] == 101


def test_a_dict_whose_keys_are_no_names_is_one_argument():
    model = capture(linear(), lambda x: {0: x}, lambda passed: passed[0])
    assert [each.name for each in model.layers[2].inputs] == ["output.0"]


def test_each_broken_limit_is_blamed_on_its_own_layer():
    table = torch.zeros(100, 16)
    layers = (lambda x: (x + table[: x.shape[1]]).mean(1), nn.BatchNorm1d(16))
    error = error_of(ppc.compile, capture(*layers, loss_fn=mean, **SEQUENCES), **JOB)
    causes = [each.notes[-1] for each in error.diagnostics]
    assert ["more than 1 value" in each for each in causes] == [False, True]


def test_a_layer_that_counts_its_rows_in_python_is_proved_only_as_far_as_tried():
    model = capture(linear(), lambda x: x.view(len(x), -1), linear(), max_rows=20)
    assert model.layers[1].outputs[0].shape == ("b", "16")
    assert ppc.compile(model, **JOB | {"micro": 20}).proved
    assert "max_rows" in str(error_of(ppc.compile, model, **JOB | {"micro": 21}))
    looping = Apply(lambda x: x * int(x.shape[1]))
    assert error_of(capture, looping, loss_fn=mean, max_rows=1, **SEQUENCES).code == "undecided"


class TakesMask(nn.Module):
    def forward(self, hidden, mask):
        return hidden.masked_fill(mask, 0)


def unpacks_two(inputs):
    hidden, mask = inputs
    return hidden * mask


@pytest.mark.parametrize(
    ("front", "back", "code"),
    [
        (linear(), TakesMask(), "arity-mismatch"),
        (lambda x: (x, x > 0, x), TakesMask(), "arity-mismatch"),
        (lambda x: {"hidden": x, "masks": x > 0}, TakesMask(), "arity-mismatch"),
        (linear(), unpacks_two, "arity-mismatch"),
        (lambda x: (x, x, x), unpacks_two, "arity-mismatch"),
        (lambda x: (x, x), lambda inputs: inputs[2], "arity-mismatch"),
        (lambda x: (x, x > 0), linear(), "arity-mismatch"),
        (lambda x: (x, (x > 0).half()), TakesMask(), "dtype-mismatch"),
        (lambda x: x.half(), linear(), "dtype-mismatch"),
        (lambda x: x.double(), nn.LayerNorm(16), "dtype-mismatch"),
        (lambda x: x.unsqueeze(1).double(), nn.Conv1d(1, 1, 1), "dtype-mismatch"),
        (linear(), nn.Embedding(4, 16), "dtype-mismatch"),
        (nn.Linear(16, 12), linear(), "shape-mismatch"),
    ],
)
def test_neighbours_that_disagree(front, back, code):
    error = error_of(capture, front, back, loss_fn=mean)
    assert error.code == code
    assert "layer `1`" in str(error)
    assert error.__cause__ is not None


def test_a_dtype_fault_names_the_cast():
    error = error_of(capture, lambda x: (x, (x > 0).half()), TakesMask())
    assert "`output.1` as torch.bool" in str(error)
    labels = torch.zeros(32, dtype=torch.int32)
    error = error_of(capture, linear(), loss_fn=F.cross_entropy, example=(X, labels))
    assert "`y` as torch.int64" in str(error)


@dataclass
class Pair:
    hidden: torch.Tensor
    mask: torch.Tensor
    note: str = "kept"


def test_members_and_their_gradients():
    frozen = linear().requires_grad_(False)
    model = capture(
        frozen,
        linear(),
        lambda x: (x, x > 0),
        TakesMask(),
        lambda x: Pair(x, x.detach()),
        lambda pair: pair.hidden * pair.mask * len(pair.note),
    )
    flags = [[each.requires_grad for each in layer.outputs] for layer in model.layers]
    assert flags == [[False], [True], [True, False], [True], [True, False], [True]]
    assert [each.name for each in model.layers[4].outputs] == ["output.hidden", "output.mask"]


def test_ties():
    first, last, twice = linear(), linear(), linear()
    last.weight = first.weight
    model = ppc.capture(nn.Sequential(first, twice, twice, last), F.mse_loss, (X, Y))
    assert [(tie.layers, tie.parameter.name) for tie in model.ties] == [
        (("0", "3"), "0.weight"),
        (("1", "2"), "1.weight"),
        (("1", "2"), "1.bias"),
    ]


def test_positions_past_the_end_of_their_table():
    class Positions(nn.Embedding):
        def forward(self, x):
            return x + super().forward(torch.arange(x.shape[1]).unsqueeze(0))

    assert ppc.compile(capture(Positions(128, 16), linear(), loss_fn=mean, **SEQUENCES), **JOB)
    model = capture(Positions(100, 16), linear(), loss_fn=mean, **SEQUENCES)
    error = error_of(ppc.compile, model, **JOB)
    assert error.diagnostics[0].witness["s"] == 101 and "out of range" in str(error)
    model = capture(linear(), lambda x: x + x[torch.arange(8)].mean(0))
    assert error_of(ppc.compile, model, **JOB, samples=100).diagnostics[0].witness["b"] == 4


@pytest.mark.parametrize(
    "mixes",
    [
        lambda x: x.index_add(0, torch.arange(1), x[:1].half()),
        lambda x: x.index_put((torch.arange(1),), x[:1].half()),
        lambda x: x * F.nll_loss(x, x.argmax(1), torch.ones(16).double()),
    ],
)
def test_dtypes_that_fake_kernels_let_through(mixes):
    with pytest.raises(RuntimeError):
        mixes(X)
    assert error_of(capture, linear(), mixes).code == "dtype-mismatch"


@pytest.mark.parametrize("profile", [False, True])
def test_metrics_beside_the_loss_stay_out_of_the_types(profile):
    def loss_fn(output, y):
        return F.mse_loss(output, y), {"error": (output - y).abs().mean().item(), "rows": y[:, 0]}

    model = capture(linear(), loss_fn=loss_fn, example=(X[:2], Y[:2]), profile=profile)
    assert [str(each) for each in model.layers[0].outputs] == ["f32[]"]


def test_a_loss_that_trains_nothing():
    error = error_of(capture, linear(), loss_fn=lambda output, y: output.detach().mean())
    assert error.code == "gradient-mismatch"


@pytest.mark.parametrize(
    ("in_eval", "text"), [(lambda x: (x, x), "it returns"), (lambda x: x.view(8, 16), "it raises")]
)
def test_a_layer_that_differs_in_eval_mode(in_eval, text):
    layer = Apply(lambda x: x if layer.training else in_eval(x))
    layers = [linear(), layer, linear()]
    plan = ppc.compile(capture(*layers), world_size=1, micro=8, accumulation=4)
    assert layer.training
    pipe = ppc.Pipeline(plan, layers, F.mse_loss)
    with pytest.raises(ppc.Error, match=f"in eval mode: layer `1`.*{text}"):
        pipe.eval_step(X, Y)
    torch.testing.assert_close(pipe.train_step(X, Y), F.mse_loss(nn.Sequential(*layers)(X), Y))


def test_code_around_the_layers_is_not_left_out_silently():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    hooked = nn.Sequential(linear())
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert "a forward of" in str(error_of(ppc.capture, Residual(linear()), F.mse_loss, (X, Y)))
    assert "hooks of" in str(error_of(ppc.capture, hooked, F.mse_loss, (X, Y)))


def test_slips_in_the_arguments_of_capture():
    assert "lazy" in str(error_of(capture, nn.LazyLinear(16)))
    assert "field and axis" in str(error_of(capture, linear(), dynamic={"x": S}))
    assert "not a device" in str(error_of(capture, linear(), device="gpu"))
    error = error_of(capture, lambda tokens: tokens + 1, example=({"labels": X}, Y))
    assert "keys are labels" in str(error) and ":0," not in str(error)


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)
        self.last, self.history = None, []

    def forward(self, x):
        self.last = x
        self.history.append(x)
        return F.dropout(self.norm(x))


@pytest.mark.parametrize("profile", [False, True])
def test_capture_changes_nothing(profile):
    layers = nn.Sequential(linear(), nn.ReLU(inplace=True), Caches())
    before, random_state = copy.deepcopy(layers.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        model = ppc.capture(layers, F.mse_loss, (X[:4], Y[:4]), profile=profile)
    assert model.layers[0].outputs[0].requires_grad
    torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0)
    assert (layers[2].last, layers[2].history) == (None, [])
    assert all(type(each) is nn.Parameter and each.grad is None for each in layers.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        lambda: nn.Sequential(nn.GRU(16, 16, batch_first=True), Apply(lambda each: each[0])),
        lambda: torch.compile(linear(), backend="eager"),
    ],
)
def test_standard_modules(make):
    model = capture(make(), linear(), loss_fn=mean, example=(torch.randn(4, 3, 16), None))
    assert model.layers[0].outputs[0].shape == ("b", "3", "16")
    assert ppc.compile(model, **JOB).proved


def test_autocast_decides_the_types():
    assert (
        capture(linear(), linear(), autocast=torch.bfloat16).layers[0].outputs[0].dtype
        == torch.bfloat16
    )
    with torch.autocast("cpu", torch.float16):
        assert capture(linear(), linear()).autocast == torch.float16


def test_estimates_follow_the_work():
    with torch.device("meta"):
        layers = [linear(), nn.Linear(16, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 16)]
    model = capture(*layers)
    small, large = model.costs(8), model.costs(16)
    assert small[2].backward_weight_us == pytest.approx(256 * small[1].backward_weight_us)
    assert large[2].backward_weight_us == pytest.approx(2 * small[2].backward_weight_us)
    assert small[2].activation_bytes == small[2].weight_grad_bytes == 2 * 8 * 4096 * 4
    assert small[2].parameter_bytes == 4 * (4096 * 4097 * 4)
    assert [len(stage.layers) for stage in ppc.compile(model, **JOB).stages] == [3, 1]
    assert error_of(ppc.compile, model, **JOB, memory_bytes=250e6).code == "out-of-memory"
    assert ppc.compile(model, **JOB, memory_bytes=250e6, optimizer_states=0).proved


def test_profiling_measures_meta_layers_and_their_bytes():
    with torch.device("meta"):
        layers = [linear(), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)]
    measured, estimated = capture(*layers, profile=True), capture(*layers)
    for rows in (4, 6, 64):
        for ours, theirs in zip(measured.costs(rows), estimated.costs(rows), strict=True):
            assert ours.forward_us > 0 and ours.forward_us != theirs.forward_us
            # The real mse_loss keeps its squares in the storage of its result.
            assert 0.99 < ours.activation_bytes / theirs.activation_bytes < 1.2


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda: ppc.capture(linear(), F.mse_loss, (X, Y)), "not a list of layers"),
        (lambda: ppc.capture([], F.mse_loss, (X, Y)), "no layers"),
        (lambda: ppc.capture([torch.relu], F.mse_loss, (X, Y)), "nn.Module"),
        (lambda: capture(linear(), example=X), "not a pair"),
        (lambda: capture(linear(), example=(X, Y[:5])), "has 5 rows"),
        (lambda: capture(linear(), loss_fn=lambda output, y: output), "scalar"),
        (lambda: capture(lambda x: (x, object()), linear()), "cannot pass between ranks"),
        (lambda: capture(lambda x: x.to(torch.int16), linear()), "cannot carry"),
        (lambda: capture(linear(), dynamic={"z": {1: S}}), "no field `z`"),
        (lambda: capture(linear(), dynamic={"x": {2: S}}), "no axis 2"),
        (lambda: ppc.Dim("s", 5, 4), "no usable values"),
    ],
)
def test_bad_arguments(action, text):
    assert text in str(error_of(action))
