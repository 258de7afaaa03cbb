"""Losses that do what one run of them does not show: keep state, or branch on sizes or data."""

import copy
import itertools
import random

import ppc
import pytest
import torch
import torch.nn.functional as F
from losses import CLASSES, ORDINARY, ce, each_ce, masked
from ranks import assert_same_gradients
from test_losses import S, batch, check_step, in_pairs, net, pipeline, with_side_loss
from torch import nn


class Stateful(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.term, self.calls, self.baseline, self.first = term, 0, 0.0, None
        self.steps = itertools.count()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("centre", torch.zeros(CLASSES).double())

    def forward(self, out, y):
        self.calls += 1
        return ce(out, y["ids"]) + self.term(self, out)


def counted_in_a_buffer(self, out):
    self.count += 1
    return self.count / 100 * out.mean()


def running_baseline(self, out):
    term = (out - self.baseline).square().mean()
    self.baseline = 0.9 * self.baseline + 0.1 * out.mean().item()
    return term


def running_centre(self, out):
    term = (out - self.centre).square().mean()
    self.centre = 0.9 * self.centre + 0.1 * out.detach().mean((0, 1))
    return term


STATEFUL = {
    "annealed": lambda self, out: min(1.0, self.calls / 100) * out.mean(),
    "after a warm-up": lambda self, out: out.mean() * (self.calls > 1000),
    "now and then": lambda self, out: out.mean() if self.calls % 16 == 0 else 0,
    "by an iterator": lambda self, out: next(self.steps) * out.mean(),
    **{each.__name__: each for each in (counted_in_a_buffer, running_baseline, running_centre)},
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_loss_that_uses_its_own_state_takes_only_the_users_microbatches(name):
    own, reference, (x, y) = Stateful(STATEFUL[name]), net(), batch([6] * 8)
    pipe = pipeline(Stateful(STATEFUL[name]))
    expected = sum(own(reference(each), target) for each, target in in_pairs(x, y)) / 4
    expected.backward()
    torch.testing.assert_close(pipe.train_step(in_pairs(x, y)), expected.detach())
    assert_same_gradients(pipe, reference)
    with pytest.raises(ppc.Error, match=r"(?s)each of its calls changes.*between steps"):
        pipe.train_step(x, y)


def test_draws_are_no_state():
    def loss_fn(out, y):
        noise = torch.randn_like(out) * random.random()
        return ce(out + 0 * noise, y["labels"])

    check_step(pipeline(loss_fn), loss_fn, *batch())


@pytest.mark.parametrize(
    "divisor",
    [
        lambda rows: min(rows, 4),
        lambda rows: max(rows, 4),
        lambda rows: float(min(rows, 16)),
        lambda rows: rows if rows > 1 else 2,
    ],
)
def test_a_threshold_on_the_rows_is_not_cut(divisor):
    pipe = pipeline(lambda out, y: out.square().sum() / divisor(len(out)))
    with pytest.raises(ppc.Error, match="treats a batch of 1 unlike"):
        pipe.train_step(*batch())


def test_a_threshold_that_only_the_whole_batch_passes_is_not_cut():
    pipe = pipeline(lambda out, y: out.square().sum() / min(len(out), 64), accumulation=64)
    with pytest.raises(ppc.Error, match="treats a batch of 128 unlike"):
        pipe.train_step(*batch([6] * 128))


def test_a_count_with_a_threshold_on_a_length_is_right_or_refused():
    def loss_fn(out, y):
        end = 9 if out.shape[1] > 9 else out.shape[1]
        return ce(out[:, :end], y["labels"][:, :end])

    pipe = pipeline(loss_fn, dynamic={"x": {1: S}, "y": {1: S}})
    refused = []
    for length in (3, 12):
        try:
            check_step(pipe, loss_fn, *batch([length, 2, 1, 1], length))
        except ppc.Error:
            refused.append(length)
            pipe = pipeline(loss_fn, dynamic={"x": {1: S}, "y": {1: S}})
    assert len(refused) < 2


def by_float(out, y):
    return masked(out, y) / (float(y["mask"].sum()) if y["mask"].any() else 1)


def term_by_float(out, y):
    loss, chosen = out.square().mean(), out[:, 0, 0] > 1e3
    return loss + out[chosen].sum() / float(chosen.sum()) if chosen.any() else loss


def test_a_count_as_a_python_integer():
    def by_int(out, y):
        return masked(out, y) / (int(y["mask"].sum()) if y["mask"].any() else 1)

    check_step(pipeline(by_int), by_int, *batch())


def test_a_branch_that_needs_data_is_refused_where_it_is_taken():
    with pytest.raises(ppc.Error, match="a branch that fails without data"):
        pipeline(by_float).train_step(*batch())
    pipe, (x, y) = pipeline(term_by_float), batch()
    check_step(pipe, term_by_float, x, y)
    x[4, 0], x[5, 0] = 1e6, -1e6  # In a later microbatch than the first.
    with pytest.raises(ppc.Error, match="a branch that fails without data"):
        pipe.train_step(x, y)


def test_labels_that_are_overwritten_only_later_are_refused():
    hides = []

    def loss_fn(out, y):
        labels = y["ids"].clone()
        if hides:
            labels[y["mask"] == 0] = -100
        return ce(out, labels)

    pipe = pipeline(loss_fn)
    check_step(pipe, loss_fn, *batch())
    hides.append(True)
    with pytest.raises(ppc.Error, match="make a new Pipeline"):
        pipe.train_step(*batch())


def test_class_weights_from_a_list_that_changes_are_refused():
    weights = [1.0, 2.0, 3.0, 4.0, 9.0]

    def loss_fn(out, y):
        return ce(out, y["labels"], weight=torch.DoubleTensor(weights))

    pipe = pipeline(loss_fn)
    check_step(pipe, loss_fn, *batch())
    weights.reverse()
    with pytest.raises(ppc.Error, match="make a new Pipeline"):
        pipe.train_step(*batch())


def test_several_means_times_the_rows_are_not_taken_for_a_mean():
    with pytest.raises(ppc.Error, match=r"cannot tell.*further count"):
        pipeline(lambda out, y: ORDINARY["z-loss"](out, y) * len(out))


def test_a_side_loss_that_a_layer_may_compute_in_two_ways_is_refused():
    def side_loss(hidden):
        chosen = hidden[..., 0] > 0
        return hidden[chosen].mean() if chosen.any() else hidden.mean()

    layers, loss_fn, x, y = with_side_loss(side_loss)
    with pytest.raises(ppc.Error, match="which branch a layer takes"):
        pipeline(loss_fn, layers, (x, y))


def test_a_branch_of_a_layer_that_leaves_the_counts_alone_is_accepted():
    layers, loss_fn, x, y = with_side_loss(lambda h: (h.abs() if h.isnan().any() else h).mean())
    reference = copy.deepcopy(layers)
    check_step(pipeline(loss_fn, layers, (x, y)), loss_fn, x, y, reference)


def test_a_frozen_teacher_may_take_its_own_paths():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=CLASSES, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    teacher = transformers.GPT2LMHeadModel(config).double().eval().requires_grad_(False)

    def loss_fn(out, y):
        with torch.no_grad():
            theirs = teacher(y["ids"], attention_mask=torch.ones_like(y["ids"])).logits
        kept = each_ce(out, y)[y["mask"] > 0].mean()
        return kept + F.kl_div(out.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")

    check_step(pipeline(loss_fn), loss_fn, *batch())
