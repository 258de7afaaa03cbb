"""The user's unsplit model, once a pipeline has its layers, and the way back to it."""

import copy
import io

import ppc
import pytest
import torch
import torch.nn.functional as F
from ranks import run
from saving import assert_is_part_of, batch, linears, pipeline, refused, sgd, train
from torch import nn

POINTER = r"pipe\.full_state_dict\(\)"


def stale_layers_cannot_be_used(rank):
    net, (x, _) = linears(), batch()
    net[:2].requires_grad_(False)  # Rank 0 then sees no weight change.
    reference, other = copy.deepcopy(net), net[2 - 2 * rank]
    early = torch.optim.SGD(net.parameters(), lr=0.1)
    with pipeline(net) as pipe:
        start = {name: each.clone() for name, each in net.state_dict().items()}
        pipe.load_state_dict(start)
        train(pipe, early)
    train(reference, sgd(reference))
    assert_is_part_of(pipe, reference)
    for use in (
        net.state_dict,
        lambda: torch.save(start, io.BytesIO()),
        lambda: torch.save(net, io.BytesIO()),
        lambda: torch.save(net.state_dict(keep_vars=True), io.BytesIO()),
        lambda: torch.save(list(net.parameters()), io.BytesIO()),
        lambda: torch.save(pipe, io.BytesIO()),
        lambda: copy.deepcopy(net),
        lambda: net(x),
        lambda: other.weight.data,
        lambda: other.weight.T,
        lambda: other.weight.double().sum(),
        lambda: torch.cat([net[0].bias, net[3].bias]),
    ):
        with refused(POINTER):
            use()
    with pytest.raises(RuntimeError, match="Missing key"):
        linears().load_state_dict(pipe.state_dict())

    assert (other.weight.shape, other.weight.stride(), other.weight.grad) == ((4, 4), (4, 1), None)
    assert sum(each.numel() for each in net.parameters()) == 80 and "Linear" in repr(net)
    with torch._C.DisableTorchFunctionSubclass():
        assert other.weight.untyped_storage().nbytes() == 4
    net.to("cpu").double().float().eval().zero_grad()

    full = pipe.full_state_dict()  # The pipeline is closed.
    if rank != 0:
        assert full == {}
        return
    assert list(full) == list(reference.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        net.load_state_dict({**full, "3.weight": torch.ones(1, 1)})
    with refused("`3.weight` has no values here"):
        net(x)
    net.load_state_dict(full)
    torch.testing.assert_close(net(x), reference(x))
    assert type(other.weight) is nn.Parameter and vars(other).keys() == vars(reference[2]).keys()


def a_loaded_model_goes_stale_again(rank):
    net, reference = linears(width=160), linears(width=160)  # Such weights travel over Gloo.
    data = batch(width=160)
    pipe = pipeline(net, example=data)
    for assign in (False, False, True):
        for model in (pipe, reference):
            train(model, sgd(model), steps=1, data=data)
        with refused(POINTER):
            net.state_dict()
        full = pipe.full_state_dict()
        if rank == 0:
            assert full["0.weight"].data_ptr() != net[0].weight.data_ptr()
            net.load_state_dict(full, assign=assign)
            torch.testing.assert_close(net.state_dict(), reference.state_dict())
    with refused("`0.weight` was replaced"):
        train(pipe, data=data)


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def extra_state_alone_is_guarded(rank):
    net = linears(2).append(Counts())
    pipe = pipeline(net, (2, 1))
    train(pipe)
    for whole in (lambda: net, net.state_dict):
        with refused(POINTER):
            torch.save(whole(), io.BytesIO())
    if full := pipe.full_state_dict():
        net.load_state_dict(full)
        assert net.state_dict()["2._extra_state"] == {"calls": 4}


def later_pipelines_go_on_from_the_trained_layers(rank):
    def make():
        net = linears()
        net[3].weight = net[0].weight
        return net.insert(2, nn.BatchNorm1d(4)).insert(3, Counts())

    for device in ("cpu", "meta"):
        with torch.device(device):
            net = make()
        reference = make()
        first = pipeline(net, (5, 1))
        first.load_state_dict(reference.state_dict())
        for counts in ((5, 1), (1, 5), (1, 5), (3, 3)):
            with pipeline(net, counts) as pipe:
                for model in (pipe, reference):
                    train(model, sgd(model), steps=1)
                assert_is_part_of(pipe, reference)
        with refused("a later Pipeline has moved"):
            first.train_step(*batch())
    model = ppc.capture(net, F.mse_loss, batch(), profile=True)
    assert [each.trainable_bytes for each in model.layers] == [80, 80, 32, 0, 80, 80]


def a_loss_with_constants_stays_whole(rank):
    net, loss_fn = linears(), nn.BCEWithLogitsLoss(pos_weight=torch.arange(4.0))
    x, y = batch()[0], batch()[1].sigmoid()
    expected = loss_fn(net(x), y).detach()
    pipe = pipeline(net, loss_fn=loss_fn)
    pipe.load_state_dict(linears().state_dict())
    torch.testing.assert_close(pipe.eval_step(x, y), expected)
    assert loss_fn.pos_weight.tolist() == [0, 1, 2, 3]
    assert list(pipe.full_state_dict()) == ([] if rank else list(linears().state_dict()))


def one_stage_leaves_the_model_whole(rank):
    net, reference = linears(), linears()
    with pipeline(net, (2, 2)) as pipe:
        train(pipe, sgd(pipe))
    with pipeline(net, (4,)) as pipe:
        train(pipe, sgd(pipe))
    train(reference, sgd(reference), steps=4)
    torch.testing.assert_close(copy.deepcopy(net).state_dict(), reference.state_dict())


def on_two_ranks(rank):
    stale_layers_cannot_be_used(rank)
    a_loaded_model_goes_stale_again(rank)
    extra_state_alone_is_guarded(rank)
    later_pipelines_go_on_from_the_trained_layers(rank)
    a_loss_with_constants_stays_whole(rank)
    one_stage_leaves_the_model_whole(rank)


def test_the_model_is_right_or_refuses():
    run(2, on_two_ranks)


class Projects(nn.Linear):
    def __init__(self, shared):
        super().__init__(4, 4)
        self.register_buffer("own", torch.randn(4, 4))
        self.register_buffer("unsaved", torch.randn(4) > 0, persistent=False)
        self.register_buffer("shared", shared)

    def forward(self, x):
        return super().forward(x @ self.own + self.unsaved + self.shared)


def replicas_are_one_model(rank, folder):
    def make(seed):
        torch.manual_seed(seed)
        shared = torch.randn(4)
        return nn.Sequential(Projects(shared), nn.BatchNorm1d(4), Projects(shared))

    pipe = pipeline(make(rank), (2, 1))
    expected = dict(make(2 * pipe.pipeline_rank).named_buffers(remove_duplicate=False))
    expected |= dict.fromkeys(("0.shared", "2.shared"), make(0)[0].shared)
    for name, buffer in pipe.named_buffers():
        torch.testing.assert_close(buffer, expected[name])

    for step in range(2):
        train(pipe, sgd(pipe), data=batch(seed=pipe.data_rank))
        full = pipe.full_state_dict()
        if step == 0:
            loss = pipe.eval_step(*batch())
        ppc.save_checkpoint(folder / str(step), pipe)
        whole = make(0).eval()
        whole[2].unsaved = make(2)[2].unsaved
        ppc.load_checkpoint(folder / str(step), whole)
        assert_is_part_of(pipe, whole)
        if rank == 0:
            torch.testing.assert_close(full, whole.state_dict())
        if step == 0:
            torch.testing.assert_close(loss, F.mse_loss(whole(batch()[0]), batch()[1]))


def test_replicas_start_evaluate_and_save_as_one_model(tmp_path):
    run(4, replicas_are_one_model, tmp_path)
