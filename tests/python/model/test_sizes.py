"""Dimensions that are open, that start at 0, or that take the place of the rows."""

from dataclasses import replace

import ppc
import pytest
import torch
from capturing import JOB, Apply, capture, error_of, linear, mean

FAR = 1 << 20
IMAGES = {"x.images": {0: ppc.Dim("n", 0, 21)}}


def scores(dim):
    example = torch.randn(4, 10, 16), None
    layers = linear(), lambda h: h @ h.mT, Apply(torch.tanh)
    return capture(*layers, loss_fn=mean, example=example, dynamic={"x": {1: dim}})


def with_images(*layers, count=3, dynamic=IMAGES):
    x = {"images": torch.randn(count, 16), "text": torch.randn(4, 16), "mask": torch.ones(4)}
    return capture(*layers, loss_fn=mean, example=(x, None), dynamic=dynamic)


@pytest.fixture(scope="module")
def model():
    return scores(ppc.Dim("s", 1, FAR, typical=32))


def test_an_open_dimension_costs_what_its_typical_size_does(model):
    closed = scores(ppc.Dim("s", 1, 32))
    assert model.costs(8) == closed.costs(8)
    plan = ppc.compile(model, **JOB)
    assert plan.simulate() == ppc.compile(closed, **JOB).simulate()
    assert any(f"s = 1..{FAR}" in line for line in plan.proved)
    assert any("the typical s = 32" in line for line in plan.assumed)


@pytest.mark.parametrize("limit", ["memory_bytes", "activation_limit_bytes"])
def test_no_peak_is_proved_for_an_open_dimension(model, limit):
    error = error_of(ppc.compile, model, **JOB, **{limit: 1 << 40})
    assert f"{limit} cannot be proved" in str(error) and "ppc.Dim" in str(error)


def test_a_plan_with_a_proved_peak_is_not_that_of_an_open_model(tmp_path):
    ppc.compile(scores(ppc.Dim("s", 1, 64)), **JOB, memory_bytes=1 << 30).save(tmp_path / "p.pb")
    other = scores(ppc.Dim("s", 1, 64, typical=8))
    assert "typically 8" in str(error_of(ppc.load_plan, tmp_path / "p.pb", other))


@pytest.mark.parametrize(
    "numbers", [(0, 0), (-1, 4), (0, 3, 4), (1, 8, 0), (2, 8, 1, 1), (1, 8, 1, 9), (1, 8, 2, 3)]
)
def test_a_dimension_needs_usable_values(numbers):
    assert error_of(ppc.Dim, "s", *numbers).diagnostics[0].code == "bad-input"


def test_layers_say_whether_they_were_sampled_and_are_recomputed(model):
    first, *rest = model.layers
    marked = replace(model, layers=(replace(first, sampled=True, recompute=True), *rest))
    plan, plain = ppc.compile(marked, **JOB), ppc.compile(model, **JOB)
    [line] = set(plan.assumed) - set(plain.assumed)
    assert "traced at a few sizes" in line
    for recompute, expected in [(None, [0]), (False, []), ([1], [1])]:
        layers = ppc.compile(marked, **JOB, recompute=recompute)._layers
        assert [index for index, each in enumerate(layers) if each.recompute] == expected


@pytest.mark.parametrize("count", [0, 1, 4, 6])
def test_a_declared_first_axis_is_not_the_rows(count):
    model = with_images(lambda x: (x["text"], x["images"] * 2), lambda both: both[0], count=count)
    assert model.example_rows == 4
    assert [each.shape for each in model.layers[0].outputs] == [("b", "16"), ("n", "16")]
    assert any("n = 0..21" in line for line in ppc.compile(model, **JOB).proved)


def test_a_layer_is_tried_with_a_size_of_zero():
    padded = with_images(lambda x: x["images"] if x["images"].shape[0] else x["text"][:1], linear())
    size = padded.layers[0].outputs[0].sizes[0]
    assert [ppc._base.expressions.evaluate(size, {"b": 4, "n": n}) for n in (0, 1, 5)] == [1, 1, 5]

    error = error_of(
        ppc.compile, with_images(lambda x: x["text"] + x["images"][0]), **JOB | {"pipeline": 1}
    )
    assert error.diagnostics[0].witness["n"] == 0


@pytest.mark.parametrize("count", [3, 6])
def test_an_undeclared_first_axis_is_refused_with_its_remedy(count):
    error = error_of(with_images, lambda x: x["text"], count=count, dynamic=None)
    assert f"`x.images` has {count} rows, but `x.text` has 4" in str(error)
    assert 'dynamic={"x.images": {0: ppc.Dim(' in str(error)


def test_some_field_must_have_the_rows():
    error = error_of(with_images, lambda x: x["text"], dynamic={"x": IMAGES["x.images"]})
    assert "declares the first axis of every field" in str(error)
