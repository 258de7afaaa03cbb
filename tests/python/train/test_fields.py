"""Fields without rows, absent fields, and microbatches past their typical size."""

import copy

import ppc
import pytest
import torch
import torch.nn.functional as F
from capturing import error_of
from ranks import assert_same_gradients, run
from torch import nn

DYNAMIC = {
    "x.text": {1: ppc.Dim("s", 1, 1 << 20, typical=4)},
    "y": {1: ppc.Dim("s", 1, 1 << 20, typical=4)},
    "x.images": {0: ppc.Dim("n", 0, 40), 1: ppc.Dim("patches", 1, 16, multiple_of=2)},
    "x.kinds": {0: ppc.Dim("n", 0, 40)},
}


class Encode(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.vision = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.text(x["text"]), self.vision(x["images"]).mean(1), x["kinds"]


class Join(nn.Linear):
    def forward(self, values):
        text, images, kinds = values
        if images.shape[0]:
            text = text + (images * kinds[:, None]).mean(0)
        return super().forward(text)


def make_layers():
    torch.manual_seed(0)
    return nn.Sequential(Encode(), Join(8, 8))


def microbatch(rows, length, images):
    x = {
        "text": torch.randn(rows, length, 8),
        "images": torch.randn(images, 4, 8),
        "kinds": torch.randint(1, 4, (images,)),
    }
    return x, torch.randn(rows, length, 8)


def start(layers, **settings):
    model = ppc.capture(layers, F.mse_loss, microbatch(2, 4, 2), dynamic=DYNAMIC)
    plan = ppc.compile(model, micro=2, accumulation=3, **settings)
    return ppc.Pipeline(plan, layers, F.mse_loss)


def whole_loss(reference, microbatches):
    outputs = torch.cat([reference(x).flatten() for x, _ in microbatches])
    return F.mse_loss(outputs, torch.cat([y.flatten() for _, y in microbatches]))


def without_images(pair, way):
    x, y = pair
    if len(x["images"]) or way == "empty":
        return pair
    return {"text": x["text"], **({"images": None, "kinds": None} if way == "none" else {})}, y


# Rows, length and images. The longest goes over Gloo, and the others through shared memory.
STEPS = [
    [(2, 4, 2), (2, 3, 7), (1, 4, 1)],
    [(2, 4, 0), (2, 2, 0)],
    [(2, 20_000, 0), (1, 1, 40), (2, 300, 0)],
    [(2, 5, 3)],
]


def train(rank):
    for settings in ({}, {"schedule": "zb_h1", "recompute": True}):
        layers = make_layers()
        reference = copy.deepcopy(layers)
        with start(layers, pipeline=2, **settings) as pipe:
            for sizes, way in ((each, way) for each in STEPS for way in ("empty", "none", "key")):
                microbatches = [microbatch(*each) for each in sizes]
                given = [without_images(each, way) for each in microbatches]
                expected = whole_loss(reference, microbatches)
                expected.backward()
                step = given[0] if len(given) == 1 else (given, None)
                assert pipe.train_step(*step) == pytest.approx(expected.item(), rel=1e-4)
                assert_same_gradients(pipe, reference, rtol=1e-3, atol=1e-5)
                assert pipe.eval_step(*step) == pytest.approx(expected.item(), rel=1e-4)
                for each in (*pipe.parameters(), *reference.parameters()):
                    each.grad = None


def test_ragged_empty_and_growing_microbatches_train_as_in_one_process():
    run(2, train)


def refusals(rank):
    x, y = microbatch(2, 4, 2)
    cases = [
        ({}, microbatch(4, 4, 4), "pass a list of microbatches"),
        ({"last_batch": "drop"}, microbatch(3, 4, 0), "pass a list of microbatches"),
        ({"last_batch": "pad"}, microbatch(1, 4, 2), "cannot be padded from 1 to 2 rows"),
        ({"last_batch": "pad"}, ([microbatch(1, 4, 2)], None), "cannot be padded"),
        ({}, ({**x, "images": None}, y), "`x.images` is absent, which makes `n` 0"),
        ({}, ({**x, "text": None}, y), "has the constants"),
        ({}, microbatch(2, 4, 41), "proved only from 0 to 40"),
    ]
    model = ppc.capture(make_layers(), F.mse_loss, (x, y), dynamic=DYNAMIC)
    for settings, step, message in cases:
        plan = ppc.compile(model, micro=2, accumulation=3, **settings)
        with ppc.Pipeline(plan, make_layers(), F.mse_loss) as pipe:
            assert message in str(error_of(pipe.train_step, *step))


def test_a_ragged_field_is_never_cut_padded_or_half_absent():
    run(1, refusals)


def from_file(rank, path):
    layers = make_layers()
    reference = copy.deepcopy(layers)
    dynamic = {name: axes for name, axes in DYNAMIC.items() if name in ("x.images", "x.kinds")}
    model = ppc.capture(layers, F.mse_loss, microbatch(2, 4, 0), dynamic=dynamic)
    ppc.compile(model, micro=2, accumulation=2, memory_bytes=1 << 30).save(path)
    microbatches = [microbatch(2, 4, 0), microbatch(2, 4, 9)]
    with ppc.Pipeline(ppc.load_plan(path), layers, F.mse_loss) as pipe:
        pipe.train_step([without_images(each, "key") for each in microbatches], None)
        whole_loss(reference, microbatches).backward()
        assert_same_gradients(pipe, reference)


def test_a_saved_plan_knows_its_ragged_fields(tmp_path):
    run(1, from_file, tmp_path / "plan.pb")


class Detect(nn.Linear):
    def forward(self, x):
        return super().forward(x["text"]), super().forward(x["boxes"])


def ragged_losses(rank):
    losses = [
        lambda out, y: F.mse_loss(out[1], y["boxes"], reduction="sum"),
        lambda out, y: F.mse_loss(out[0], y["text"]) + 0.5 * F.mse_loss(out[1], y["boxes"]),
    ]
    sizes = [(3, 7), (1, 1), (2, 0)]
    xs, ys = (
        [{"text": torch.randn(b, 4), "boxes": torch.randn(n, 4)} for b, n in sizes] for _ in "xy"
    )
    x, y = ({key: torch.cat([each[key] for each in part]) for key in part[0]} for part in (xs, ys))
    dynamic = {name: {0: ppc.Dim("n", 0, 30)} for name in ("x.boxes", "y.boxes")}
    for loss_fn in losses:
        layers = nn.Sequential(Detect(4, 4))
        reference = copy.deepcopy(layers)
        expected = loss_fn(reference(x), y)
        expected.backward()
        model = ppc.capture(layers, loss_fn, (xs[0], ys[0]), dynamic=dynamic)
        with ppc.Pipeline(ppc.compile(model, micro=3, accumulation=3), layers, loss_fn) as pipe:
            assert pipe.train_step(xs, ys) == pytest.approx(expected.item(), rel=1e-5)
            assert_same_gradients(pipe, reference)


def test_a_loss_over_a_ragged_axis_is_that_of_the_whole_batch():
    run(1, ragged_losses)
