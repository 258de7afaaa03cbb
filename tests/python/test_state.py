"""Layers with state, layers that write to their inputs, and batches that need care."""

import copy
import random

import ppc
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from ranks import assert_same_gradients, run
from test_capture import Apply
from test_pipeline import JOB, batch, blocks, pipeline
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

ALONE = {"world_size": 1, "pipeline": 1}


def by_microbatch(reference, x, y, loss_fn=F.mse_loss):
    for part, target in zip(x.split(4), y.split(4), strict=True):
        (loss_fn(reference(part.clone()), target.clone()) * len(part) / len(x)).backward()


class Centers(nn.Linear):
    def __init__(self, rows):
        super().__init__(16, 16)
        self.register_buffer("center", torch.zeros(rows, 16))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.center.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x - self.center[0]) * random.random() / self.calls


def recomputed_state(rank):
    def layers():
        torch.manual_seed(0)
        norm = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        return nn.Sequential(Centers(1), Centers(20_000), nn.BatchNorm1d(16), norm, nn.Tanh())

    ours, reference = layers(), layers()
    pipe = pipeline(ours, recompute=True, last_batch="drop", layers_per_stage=[4, 1])
    for step in range(2):
        random.seed(step)
        pipe.train_step(*batch(seed=step))
        random.seed(step)
        by_microbatch(reference, *batch(seed=step))
    if rank == 0:
        assert_same_gradients(pipe, reference)
        torch.testing.assert_close(pipe.state_dict(), reference.state_dict())
        assert ours[0].calls == 16


def test_a_recomputed_layer_changes_its_state_once():
    run(2, recomputed_state)


def writes_in_place(rank):
    def layers():
        first, second = blocks(2)
        scale = Apply(lambda x: x.div_(3))
        return nn.Sequential(nn.Flatten(), scale, first[0], nn.ELU(inplace=True), second)

    def loss_fn(output, y):
        return F.mse_loss(output, y.clamp_(min=0))

    reference, (x, y) = layers(), batch()
    by_microbatch(reference, x, y, loss_fn)
    for recompute in (False, True):
        with pipeline(layers(), loss_fn, recompute=recompute, layers_per_stage=[3, 2]) as pipe:
            pipe.train_step(x, y)
            assert_same_gradients(pipe, reference)
    torch.testing.assert_close((x, y), batch())


def test_layers_that_write_to_their_inputs():
    run(2, writes_in_place)


def frozen_tie(rank):
    torch.manual_seed(rank)
    first, last = nn.Linear(16, 16), nn.Linear(16, 16)
    last.weight = first.weight.requires_grad_(False)
    pipeline([first, last]).train_step(*batch())
    return first.weight.tolist()


def test_a_frozen_tie_starts_equal():
    first, second = run(2, frozen_tie)
    assert first == second


def test_evaluation_counts_every_row_though_training_drops_some():
    layers, (x, y) = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)), batch(9)
    expected = copy.deepcopy(layers).eval()(x).detach()
    with pipeline(layers, **ALONE, last_batch="drop") as pipe:
        loss, outputs = pipe.eval_step(x, y, return_outputs=True)
        torch.testing.assert_close((loss, outputs), (F.mse_loss(expected, y), expected))
        torch.testing.assert_close(pipe.eval_step([x[:1]], [y[:1]]), F.mse_loss(expected[0], y[0]))
        with pytest.warns(UserWarning, match="left none of it"):
            pipe.train_step(x[:3], y[:3])


def test_padding_is_not_advised_for_batch_norm():
    model = ppc.capture([nn.Linear(16, 16), nn.BatchNorm1d(16)], F.mse_loss, batch())
    with pytest.raises(ppc.Error, match='last_batch="drop", or a narrower'):
        ppc.compile(model, **JOB | ALONE)
    with pytest.warns(UserWarning, match="batch statistics of layer `1`"):
        ppc.compile(model, **JOB | ALONE, last_batch="pad")


@pytest.mark.parametrize(
    ("loss_fn", "first_label", "x_requires_grad", "text"),
    [
        (nn.CrossEntropyLoss(torch.rand(16)), 0, False, "class weights"),
        (nn.CrossEntropyLoss(reduction="sum"), 0, False, "must return a mean"),
        (F.cross_entropy, -100, False, 'mean_over="tokens"'),
        (F.cross_entropy, 0, True, "`x` requires a gradient"),
    ],
)
def test_a_step_that_would_differ_from_one_process_warns(
    loss_fn, first_label, x_requires_grad, text
):
    x, y = batch(4)[0].requires_grad_(x_requires_grad), torch.tensor([first_label, 1, 2, 3])
    with pytest.warns(UserWarning, match=text) as caught:
        pipeline(blocks(1), loss_fn, (x, y), **ALONE).train_step(x, y)
    assert caught[0].filename.endswith(("test_state.py", "test_pipeline.py"))


def test_a_meta_buffer_that_nothing_sets():
    with torch.device("meta"):
        layer = Centers(1)
    with pytest.warns(UserWarning, match="`center` of a Centers"):
        pipeline([layer], **ALONE)
    assert layer.center.eq(0).all() and layer.weight.ne(0).all()


def pytorchs_own_calls(rank, folder):
    pipe, whole = pipeline(blocks()), blocks().state_dict()
    pipe.load_state_dict({name: 2 * each for name, each in whole.items()})
    for name, each in pipe.state_dict().items():
        torch.testing.assert_close(each, 2 * whole[name])
    with pytest.raises(RuntimeError, match="typo"):
        pipe.load_state_dict({**whole, "typo": torch.ones(1)})

    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def state_of(pipe, optimizer):
        states = get_state_dict(pipe, optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))

    def step(pipe, optimizer):
        loss = pipe.train_step(*batch())
        optimizer.step()
        optimizer.zero_grad()
        return loss

    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.1)
    step(pipe, optimizer)
    dcp.save(state_of(pipe, optimizer), checkpoint_id=folder)
    expected = [step(pipe, optimizer) for _ in range(2)]
    pipe = pipeline(blocks(), schedule="zb_v")
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.1)
    state = state_of(pipe, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(pipe, optimizer, **state, options=options)
    torch.testing.assert_close([step(pipe, optimizer) for _ in range(2)], expected)


def test_pytorchs_own_calls_for_checkpoints(tmp_path):
    run(2, pytorchs_own_calls, tmp_path)
