"""Layers that communicate themselves, and what happens when they leave the plan."""

import copy
import inspect
import signal
import time

import ppc
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.checkpoint import checkpoint

JOB = {"micro": 2, "accumulation": 2}
STYLES = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.first = lambda: None

    def forward(self, x):
        self.first()
        return x + self.down(self.up(x).tanh())


class ByHand(Block):
    """Its weights arrive cut, and it says itself how the parts belong together."""

    def forward(self, x):
        mesh = ppc.device_mesh()["tensor"]
        shared = DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        part = F.linear(self.up(shared).tanh(), self.down.weight)
        return x + DTensor.from_local(part, mesh, [Partial()]).full_tensor() + self.down.bias


class Centred(nn.Linear):
    """It subtracts the mean over all replicas' rows."""

    def forward(self, x):
        x = super().forward(x)
        sums = torch.cat([x.sum(0), x.new_ones(x.shape[0], 1).sum(0)])
        sums = all_reduce(sums, group=ppc.group("data"))
        return (x - sums[:-1] / sums[-1]).tanh()


def made(*kinds):
    torch.manual_seed(0)
    return nn.Sequential(*(kind() for kind in kinds))


def data(rows):
    return torch.randn(2, rows, 8, generator=torch.Generator().manual_seed(1)).unbind()


def pipeline(layers, tp_plan=None, **settings):
    model = ppc.capture(layers, F.mse_loss, data(2), tp_plan=tp_plan)
    return ppc.Pipeline(ppc.compile(model, **JOB | settings), layers, F.mse_loss, timeout=60)


def assert_same_gradients(pipe, reference):
    expected = dict(reference.named_parameters())
    for name, weight in pipe.named_parameters():
        gradient = weight.grad.full_tensor() if isinstance(weight, DTensor) else weight.grad
        torch.testing.assert_close(gradient, expected[name].grad)


def own_styles(rank):
    cuts = {"*.up.weight": Shard(0), "*.up.bias": Shard(0), "*.down.weight": Shard(1)}
    for kind, tp_plan in ((Block, STYLES), (ByHand, cuts)):
        layers, reference = made(kind, kind), made(Block, Block)
        with pipeline(layers, tp_plan, tensor=2, pipeline=1) as pipe:
            assert any("collectives inside layers" in each for each in pipe.plan.proved)
            x, y = data(3)
            pipe.train_step(x, y)
            F.mse_loss(reference(x), y).backward()
            assert_same_gradients(pipe, reference)
            weight, flag = pipe.get_parameter("0.up.weight"), torch.tensor(rank).byte()
            assert weight.to_local().shape == (6, 8)
            dist.all_reduce(flag, dist.ReduceOp.MIN, group=weight.device_mesh.get_group())
            assert flag == 0


def test_pytorchs_styles_and_a_layers_own_code_match_one_process():
    ranks.run(2, own_styles)


def centred(rank):
    layers = made(lambda: nn.Linear(8, 8), lambda: Centred(8, 8))
    reference = copy.deepcopy(layers)
    x, y = data(5)
    # The second replica has one short microbatch, and so nothing for the second turn.
    turns, own = ([0, 1, 4], [2, 3]), slice(4) if rank == 0 else slice(4, 5)
    expected = sum(F.mse_loss(reference(x[i]), y[i], reduction="sum") for i in turns) / y.numel()
    expected.backward()
    with pipeline(layers, pipeline=1) as pipe:
        torch.testing.assert_close(pipe.train_step(x[own], y[own]), expected.detach())
        assert_same_gradients(pipe, reference)
        torch.testing.assert_close(pipe.evaluate([(x[own], y[own])]), expected.detach())


def test_a_replica_without_a_microbatch_still_joins_a_sum():
    ranks.run(2, centred)


class Averaged(nn.Linear):
    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean(0), dist.ReduceOp.AVG, group=ppc.group("data"))
        return super().forward(x - mean)


class Checkpointed(Centred):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def without_a_neutral_part(rank):
    for kind, words in ((Averaged, "an average"), (Checkpointed, "use recompute=")):
        with pipeline(made(lambda kind=kind: kind(8, 8)), pipeline=1) as pipe:
            pipe.train_step(*data(4))
            with pytest.raises(ppc.Error, match=words):
                pipe.train_step(*data(4 - 2 * rank))


def test_a_short_step_is_refused_where_a_filler_would_change_the_result():
    ranks.run(2, without_a_neutral_part)


def unplanned(rank, group_of):
    def extra():
        dist.all_reduce(torch.ones(3), group=group_of())

    layers = made(Block, Block)
    pipe = pipeline(layers, STYLES, tensor=2, pipeline=2)
    if rank == 3:
        layers[1].first = extra
    pipe.train_step(*data(4))


def tensor_group():
    return ppc.group("tensor")


def world():
    return None


@pytest.mark.parametrize("group_of", [tensor_group, world])
def test_a_call_outside_the_plan_stops_all_ranks_and_names_its_line(group_of):
    line = inspect.getsourcelines(unplanned)[1] + 2
    *others, own = ranks.outcomes(4, unplanned, group_of)
    assert "collective-mismatch" in own.text
    assert all(f"test_own_collectives.py:{line}" in each.text for each in (*others, own))
    assert [each.culprit for each in others] == [3] * 3


def killed(rank, note):
    layers = made(Block, Block)
    pipe = pipeline(layers, STYLES, tensor=2, pipeline=2)
    pipe.train_step(*data(4))
    if rank == 2:  # It dies while it waits for its peer's part of a sum.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        layers[1].first = lambda: (note.write_text(str(time.time() + 1)), signal.alarm(1))
    if rank == 3:
        layers[1].first = lambda: time.sleep(1.5)
    with pytest.raises(ppc.Error) as caught:
        pipe.train_step(*data(4))
    return caught.value.culprit, time.time() - float(note.read_text())


def test_a_rank_that_is_killed_inside_a_collective_is_named(tmp_path):
    outcomes = ranks.outcomes(4, killed, tmp_path / "note")
    assert outcomes.pop(2).kind == "killed"
    assert all(culprit == 2 and seconds < 5 for culprit, seconds in outcomes), outcomes
