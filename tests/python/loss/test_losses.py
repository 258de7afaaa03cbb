"""With default settings, any loss gives what one process gives on the whole batch, or an error."""

import copy

import ppc
import pytest
import torch
import torch.nn.functional as F
from losses import CLASSES, MIXING, ORDINARY, ce, each_ce, targets
from ranks import assert_same_gradients, run
from torch import nn

S = ppc.Dim("s", 2, 12)
# How many tokens of each row count. The second microbatch has none, and the last is short.
KEPT = [6, 5, 0, 0, 1, 2, 6]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Linear(8, CLASSES)).double()


def batch(kept=KEPT, length=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(len(kept), length, 3, generator=generator).double()
    return x, targets(len(kept), length, generator, kept)


def rows(value, part):
    return {k: v[part] for k, v in value.items()} if isinstance(value, dict) else value[part]


def in_pairs(x, y):
    return [(rows(x, slice(i, i + 2)), rows(y, slice(i, i + 2))) for i in range(0, len(x), 2)]


def pipeline(loss_fn, layers=None, example=None, options=(), dynamic=None, **settings):
    layers = layers or net()
    model = ppc.capture(layers, loss_fn, example or batch([6, 6]), dynamic=dynamic, max_rows=2)
    plan = ppc.compile(model, **{"world_size": 1, "micro": 2, "accumulation": 4} | settings)
    return ppc.Pipeline(plan, layers, loss_fn, **dict(options))


def check_step(pipe, loss_fn, x, y, reference=None):
    reference = reference or net()
    expected = loss_fn(reference(x), y)
    expected.backward()
    pipe.zero_grad()
    torch.testing.assert_close(pipe.train_step(x, y), expected.detach())
    assert_same_gradients(pipe, reference)
    return expected.detach()


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_loss_is_that_of_the_whole_batch(name):
    loss_fn, varies = ORDINARY[name], name in ("shifted", "over full rows", "selected", "z-loss")
    pipe = pipeline(loss_fn, dynamic={"x": {1: S}, "y": {1: S}} if varies else None)
    length = 4 if varies else 6
    check_step(pipe, loss_fn, *batch([length] * 8, length))
    expected = check_step(pipe, loss_fn, *batch())
    torch.testing.assert_close(pipe.evaluate(in_pairs(*batch())), expected)


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_rows_takes_only_the_users_microbatches(name):
    loss_fn, reference, (x, y) = MIXING[name], net(), batch([6] * 8)
    pipe = pipeline(loss_fn, last_batch="drop")
    expected = sum(loss_fn(reference(each), target) for each, target in in_pairs(x, y)) / 4
    expected.backward()
    torch.testing.assert_close(pipe.train_step(in_pairs(x, y)), expected.detach())
    assert_same_gradients(pipe, reference)
    with pytest.raises(ppc.Error, match=r"(?s)8 rows cannot be cut.*losses\.py.*own microbatches"):
        pipe.train_step(x, y)
    assert_same_gradients(pipe, reference)


@pytest.mark.parametrize("chosen", [lambda y: slice(None), lambda y: y["mask"][:, 0] > 0])
def test_a_mean_over_elements_weighs_microbatches_by_their_lengths(chosen):
    def loss_fn(out, y):
        return (out - y["soft"])[chosen(y)].square().mean()

    pipe, reference = pipeline(loss_fn, dynamic={"x": {1: S}, "y": {1: S}}), net()
    parts = [batch([1, 1], 3), batch([0, 0], 5), batch([0, 1], 12, seed=1)]
    errors = [(reference(x) - y["soft"])[chosen(y)].flatten() for x, y in parts]
    expected = torch.cat(errors).square().mean()
    expected.backward()
    torch.testing.assert_close(pipe.train_step(parts), expected.detach())
    assert_same_gradients(pipe, reference)


def test_padding_stays_out_of_the_counts():
    check_step(pipeline(ORDINARY["z-loss"], last_batch="pad"), ORDINARY["z-loss"], *batch())


def test_a_batch_with_no_label_gives_no_gradient():
    pipe = pipeline(ORDINARY["mask"])
    assert pipe.train_step(*batch([0] * 4)) == 0
    assert all(each.grad is None for each in pipe.parameters())


def test_new_class_weights_and_coefficients_take_effect():
    class Annealed(nn.CrossEntropyLoss):
        beta = 0.5

        def forward(self, out, y):
            return super().forward(out.transpose(1, 2), y["labels"]) + self.beta * out.mean()

    loss_fn = Annealed(torch.ones(CLASSES).double())
    pipe = pipeline(loss_fn)
    check_step(pipe, loss_fn, *batch())
    loss_fn.weight, loss_fn.beta = torch.arange(CLASSES).double(), 3.0
    check_step(pipe, loss_fn, *batch())


def test_a_loss_that_changes_later_is_followed_or_refused():
    chosen = ["mse"]

    def loss_fn(out, y):
        return ORDINARY[chosen[0]](out, y)

    pipe = pipeline(loss_fn)
    check_step(pipe, loss_fn, *batch())
    chosen[0] = "huber"
    check_step(pipe, loss_fn, *batch())
    chosen[0] = "ignored -100"
    with pytest.raises(ppc.Error, match="make a new Pipeline"):
        pipe.train_step(*batch())


def test_a_threshold_that_changes_later_is_refused():
    least = [0.0]

    def loss_fn(out, y):
        return each_ce(out, y)[y["soft"][..., 0] > least[0]].mean()

    pipe = pipeline(loss_fn)
    check_step(pipe, loss_fn, *batch())
    least[0] = 0.2
    with pytest.raises(ppc.Error, match="pass what changes as a tensor in y"):
        pipe.train_step(*batch())


def labelled(kept=KEPT):
    x, y = batch(kept)
    return x, y["labels"]


def test_other_code_under_is_capturing_needs_a_stated_mean():
    def loss_fn(out, labels):
        return out.mean() if ppc.is_capturing() else ce(out, labels)

    with pytest.raises(ppc.Error, match="is_capturing"):
        pipeline(loss_fn, example=labelled()).train_step(*labelled())
    pipe = pipeline(loss_fn, example=labelled(), options={"mean_over": "tokens"})
    (x, y), reference = labelled(), net()
    expected = ce(reference(x), y)
    expected.backward()
    torch.testing.assert_close(pipe.train_step(in_pairs(x, y)), expected.detach())
    assert_same_gradients(pipe, reference)


def test_a_loop_over_rows_needs_a_stated_mean_and_the_users_microbatches():
    def loss_fn(out, y):
        return sum(F.mse_loss(*each) for each in zip(out, y["soft"], strict=True)) / len(out)

    with pytest.raises(ppc.Error, match=r"(?s)cannot tell.*as a loop does.*mean_over"):
        pipeline(loss_fn)
    pipe, (x, y) = pipeline(loss_fn, options={"mean_over": "rows"}), batch()
    torch.testing.assert_close(pipe.train_step(in_pairs(x, y)), loss_fn(net()(x), y).detach())
    pipe = pipeline(lambda out, y: (loss_fn(out, y), {"rows": 1}), options={"mean_over": "rows"})
    with pytest.raises(ppc.Error, match="how the metrics of loss_fn add up"):
        pipe.train_step(in_pairs(x, y))


@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (ce, {"mean_over": "rows"}),
        (ce, {"mean_over": lambda y: len(y)}),
        (lambda out, y: ce(out, y, reduction="sum"), {"mean_over": "tokens"}),
        (lambda out, y: ce(out, y, reduction="none").mean(), {"mean_over": "tokens"}),
        (lambda out, y: ce(out, y, weight=torch.arange(5.0).double()), {"mean_over": "tokens"}),
        (lambda out, y: ce(out[:, :-1], y[:, 1:]), {"mean_over": "tokens", "ignore_index": -100}),
    ],
)
def test_a_mean_over_that_contradicts_the_loss_is_refused(loss_fn, options):
    with pytest.raises(ppc.Error, match="contradicts loss_fn"):
        pipeline(loss_fn, example=labelled(), options=options).train_step(*labelled())


def test_tokens_are_those_that_the_loss_counts():
    def loss_fn(out, y):
        return ce(out[:, :-1], y[:, 1:])

    pipe = pipeline(loss_fn, example=labelled(), options={"mean_over": "tokens"})
    check_step(pipe, loss_fn, *labelled())


def two_calls(kept, total_weight, **options):
    (x, y), reference = labelled(kept), net()
    pipe = pipeline(ce, example=(x, y), options=options)
    parts = (slice(4), slice(4, None))
    loss = sum(pipe.train_step(x[each], y[each], total_weight=total_weight) for each in parts)
    expected = ce(reference(x), y)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    assert_same_gradients(pipe, reference)


def test_several_calls_add_up_to_one_mean_only_in_a_known_unit():
    two_calls(KEPT, sum(KEPT), mean_over="tokens")
    two_calls([6] * 7, 7)
    for kept, total in ((KEPT, sum(KEPT)), ([6] * 7, 42), ([6] * 4 + [3] * 3, 7)):
        with pytest.raises(ppc.Error, match="its unit is not known"):
            two_calls(kept, total)
    with pytest.raises(ppc.Error, match="contradicts loss_fn"):
        two_calls([6] * 4 + [3] * 3, 7, mean_over="rows")


def test_a_count_that_comes_with_each_microbatch_is_refused():
    def loss_fn(out, y):
        return ce(out, y["labels"], reduction="sum") / y["count"]

    def counted(x, labels):
        return x, {"labels": labels, "count": (labels >= 0).sum()}

    pipe = pipeline(loss_fn, example=counted(*labelled()))
    check_step(pipe, loss_fn, *counted(*labelled()))
    parts = [counted(*each) for each in in_pairs(*labelled())]
    with pytest.raises(ppc.Error, match=r"divides a sum by `y\.count`"):
        pipe.train_step(parts)
    with pytest.raises(ppc.Error, match=r"divides a sum by `y\.count`"):
        pipeline(loss_fn, example=parts[0]).evaluate(parts)


def test_a_pass_in_which_an_optional_term_stays_empty():
    loss_fn, (x, y) = ORDINARY["optional_term"], batch()
    y["padded"].clamp_(max=3)
    pipe = pipeline(loss_fn)
    torch.testing.assert_close(pipe.eval_step(x, y), check_step(pipe, loss_fn, x, y))


def test_rebound_class_weights_are_refused():
    weights = [torch.ones(CLASSES).double()]

    def loss_fn(out, y):
        return ce(out, y["labels"], weight=weights[0]) if y["mask"].any() else 0 * out.sum()

    pipe = pipeline(loss_fn)
    check_step(pipe, loss_fn, *batch())
    weights[0] = torch.arange(CLASSES).double()
    with pytest.raises(ppc.Error, match="make a new Pipeline"):
        pipe.train_step(*batch())


class Front(nn.Linear):
    least = 0

    def __init__(self, side_loss):
        super().__init__(3, 8, dtype=torch.float64)
        self.side_loss = side_loss

    def forward(self, x):
        hidden = super().forward(x["features"])
        return hidden, x["mask"] > self.least, self.side_loss(hidden)


class Back(nn.Linear):
    def forward(self, passed):
        return super().forward(passed[0]), *passed[1:]


def with_side_loss(side_loss):
    def loss_fn(output, y):
        logits, mask, side = output
        return each_ce(logits, y)[mask].mean() + 0.1 * side

    torch.manual_seed(0)
    layers, (x, y) = nn.Sequential(Front(side_loss), Back(8, CLASSES).double()), batch()
    return layers, loss_fn, {"features": x, "mask": y["mask"]}, y


@pytest.mark.parametrize("side_loss", [torch.mean, lambda hidden: hidden.norm(p=1)])
def test_a_mask_and_a_side_loss_that_come_through_the_layers(side_loss):
    layers, loss_fn, x, y = with_side_loss(side_loss)
    reference = copy.deepcopy(layers)
    check_step(pipeline(loss_fn, layers, (x, y)), loss_fn, x, y, reference)


def test_a_mask_that_the_layers_later_make_differently_is_refused():
    layers, loss_fn, x, y = with_side_loss(torch.mean)
    pipe = pipeline(loss_fn, layers, (x, y))
    layers[0].least = -1
    with pytest.raises(ppc.Error, match="pass the mask in y"):
        pipe.train_step(x, y)


@torch.library.custom_op("ppc_tests::fused_mean", mutates_args=())
def fused_mean(values: torch.Tensor) -> torch.Tensor:
    return values.mean()


fused_mean.register_fake(lambda values: values.new_empty(()))


def test_a_side_loss_from_an_unknown_operator_needs_a_stated_mean():
    layers, loss_fn, x, y = with_side_loss(lambda hidden: fused_mean(hidden.detach()))
    with pytest.raises(ppc.Error, match=r"cannot tell.*fused_mean"):
        pipeline(loss_fn, layers, (x, y))


def test_padding_that_would_enter_a_side_loss_is_refused():
    layers, loss_fn, x, y = with_side_loss(torch.mean)
    with pytest.raises(ppc.Error, match="which its padding has entered"):
        pipeline(loss_fn, layers, (x, y), last_batch="pad").train_step(x, y)


def test_data_that_requires_a_gradient_is_refused():
    x, y = batch()
    with pytest.raises(ppc.Error, match="`x` requires a gradient"):
        pipeline(ORDINARY["mse"]).train_step(x.requires_grad_(), y)


def with_metrics(out, y):
    real, loss = y["labels"] >= 0, ORDINARY["z-loss"](out, y)
    right = (out.argmax(-1) == y["labels"]).sum()
    rare = y["labels"] == 2
    return loss, {
        "loss": loss.detach(),
        "accuracy": right / real.sum(),
        "recall": ((out.argmax(-1) == 2) & rare).sum() / rare.sum(),
        "wrong": real.sum() - right,
        "right": right,
        "as a number": right.item() / out.shape[0],
        "tokens": real.sum(),
        "rows": out.shape[0],
        "by class": out.softmax(-1).sum((0, 1)),
    }


def metrics_on_ranks(rank, folder):
    (x, y), reference = batch([*KEPT, 3, 1, 4]), net()
    loss, metrics = with_metrics(reference(x), y)
    loss.backward()
    expected = {name: float(each) if name != "by class" else each for name, each in metrics.items()}
    model = ppc.capture(net(), with_metrics, batch([6, 6]), dynamic={"x": {1: S}, "y": {1: S}})
    plan = ppc.compile(model, pipeline=2, micro=2, accumulation=4, schedule="zb_h1", recompute=True)
    plan.save(folder / f"{rank}.pb")
    pipe = ppc.Pipeline(ppc.load_plan(folder / f"{rank}.pb"), net(), with_metrics)
    share = (slice(7), slice(7, None))[pipe.data_rank]
    own = x[share], rows(y, share)
    for got, found in (pipe.train_step(*own), pipe.evaluate(in_pairs(*own))):
        torch.testing.assert_close(got, loss.detach())
        assert found["right"].dtype == found["rows"].dtype == torch.int64
        found = {name: each if each.dim() else float(each) for name, each in found.items()}
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)
    assert_same_gradients(pipe, reference)

    with pytest.raises(ppc.Error, match="cannot be spread over replicas"):
        pipeline(MIXING["rmse"], world_size=4, pipeline=2).train_step(*batch([6, 6]))

    # One replica has no label, and then no data at all.
    loss_fn, (x, y), reference = ORDINARY["mask"], batch([2, 5, 1, 0, 0]), net()
    pipe, expected = pipeline(loss_fn, world_size=4, pipeline=2), loss_fn(reference(x), y)
    expected.backward()
    for share in (slice(3, None), slice(0)):
        share = share if pipe.data_rank else slice(3)
        pipe.zero_grad()
        torch.testing.assert_close(pipe.train_step(x[share], rows(y, share)), expected.detach())
        assert_same_gradients(pipe, reference)


def test_every_rank_gets_the_metrics_of_the_whole_batch_counted_once(tmp_path):
    run(4, metrics_on_ranks, tmp_path)


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda out: out.mean().exp(), "applies `exp`"),
        (lambda out: out.argmax(-1), "changes with the batch"),
        (lambda out: "text", "is a str"),
    ],
)
def test_a_metric_that_does_not_add_up_is_refused(metric, cause):
    with pytest.raises(ppc.Error, match=f"metric `mine`.*{cause}"):
        pipeline(lambda out, y: (out.mean(), {"mine": metric(out)}))
    with pytest.raises(ppc.Error, match=f"metric `mine`.*{cause}"):
        pipeline(lambda out, y: (out.norm(), {"mine": metric(out)}))
