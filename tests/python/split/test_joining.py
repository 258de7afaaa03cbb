"""The layers of a stage share one run of the model's forward, where nobody can tell."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from ranks import run
from split import own_models as own
from split.comparing import JOB, assert_same_step, join, start
from torch import nn


class Attends(own.Block):
    dropout = 0.0

    def forward(self, x, mask):
        h = self.mix(self.norm(x))[:, None]
        return x + F.scaled_dot_product_attention(h, h, h, mask, self.dropout)[:, 0]


class DropsAttention(Attends):
    dropout = 0.5


class Drops(own.Block):
    def forward(self, x, mask):
        return F.dropout(super().forward(x, mask), 0.5 * (self.index % 3 > 0), self.training)


class DropsLater(own.Block):
    """It is put in training mode after the call."""

    def __init__(self, index):
        super().__init__(index)
        self.dropout = nn.Dropout(0.5).eval()

    def forward(self, x, mask):
        return self.dropout(super().forward(x, mask))


class NeedsTwoRows(own.Block):
    def forward(self, x, mask):
        return super().forward(x + 0 * x[1], mask)


class DrawsInPython(own.Block):
    def forward(self, x, mask):
        return super().forward(x, mask) * random.uniform(0.5, 1)


def runs_of_forward(step):
    """For each microbatch, on this rank."""
    with mock.patch.object(own.Gpt, "body", autospec=True, side_effect=own.Gpt.body) as body:
        step(own.text(6))
    return body.call_count / JOB["accumulation"]


def counts_runs(rank):
    join()
    counts = {}
    for name, block, options in (
        ("plain", own.Block, {}),
        ("attention", Attends, {}),
        ("recomputed", own.Block, {"recompute": True}),
        ("memory limit", own.Block, {"memory_bytes": 1 << 30}),
        ("dropout", Drops, {}),
    ):
        pipe, _ = start(own.Gpt(block), own.text(), layers_per_stage=[4, 2], **options)
        if rank == 0:
            counts[name] = runs_of_forward(pipe.train_step), runs_of_forward(pipe.eval_step)
        else:
            pipe.train_step(own.text(6))
            pipe.eval_step(own.text(6))
    return counts


def test_how_often_a_stage_runs_the_forward():
    """It has three blocks, and the embeddings, which end after `body` has begun."""
    assert run(2, counts_runs)[0] == {
        "plain": (1, 1),
        "attention": (1, 1),
        "recomputed": (4, 4),  # What a second run adds to the count is undone.
        "memory limit": (4, 4),
        "dropout": (3, 1),
    }


def losses_by_partition(rank, block):
    join()
    losses = []
    for partition in ([1, 5], [4, 2]):
        torch.manual_seed(0)
        pipe, _ = start(own.Gpt(block), own.text(), layers_per_stage=partition)
        pipe.train()
        losses.append([pipe.train_step(own.text()).item() for _ in range(2)])
    return losses


@pytest.mark.parametrize("block", [Drops, DropsAttention, DropsLater, DrawsInPython])
def test_draws_do_not_depend_on_the_partition(block):
    first, second = run(2, losses_by_partition, block)[0]
    assert first[0] != first[1]
    assert second == first


def evaluates_with_padding(rank):
    join()
    torch.manual_seed(0)
    pipe, reference = start(
        own.Gpt(NeedsTwoRows), own.text(6), last_batch="drop", layers_per_stage=[3, 3]
    )
    torch.testing.assert_close(pipe.eval_step(own.text(5)), reference(*own.text(5))[1])


def test_the_blocks_of_the_last_stage_get_their_padding():
    run(2, evaluates_with_padding)


def follows_under_partitions(rank, kinds):
    join()
    joined = set()
    for kind, first in itertools.product(kinds, (2, 3, 5)):
        torch.manual_seed(0)
        pipe, reference = start(kind(), own.text(), layers_per_stage=[first, 6 - first])
        batch = own.text(2, 16)
        with mock.patch.object(kind, "body", autospec=True, side_effect=kind.body) as body:
            loss = pipe.train_step(*batch)
        assert_same_step(pipe, reference, loss, reference(*batch)[1])
        if body.call_count < (first, 6 - first)[rank]:
            joined.add(kind)
    return joined


def test_joined_layers_follow_one_process():
    kinds = [own.Gpt, own.SharesADict, own.ChangesWhatBlocksShare]
    assert set().union(*run(2, follows_under_partitions, kinds)) == set(kinds)
