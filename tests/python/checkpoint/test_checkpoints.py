"""A checkpoint brings back all that was saved, or refuses and changes nothing."""

import copy
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import ppc
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import outcomes, run
from saving import assert_is_part_of, linears, pipeline, refused, sgd, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

FIXTURE = Path(__file__).parents[2] / "fixtures" / "v1" / "checkpoint"


def draws():
    return torch.rand(1).item(), random.random(), np.random.random()


def seed_all(seed):
    for each in (torch.manual_seed, random.seed, np.random.seed):
        each(seed)


def rate_for_each_layer(model):
    groups = [
        {"params": layer.parameters(), "lr": 0.01 * (1 + int(name))}
        for name, layer in model.named_children()
    ]
    optimizer = torch.optim.AdamW(groups)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)


def each_rank_gets_its_own(rank, folder):
    def advance(model, optimizer, scheduler):
        for _ in range(2):
            train(model, optimizer, steps=1)
            scheduler.step()

    reference, pipe = linears(), pipeline(linears())
    theirs, ours = rate_for_each_layer(reference), rate_for_each_layer(pipe)
    advance(reference, *theirs)
    advance(pipe, *ours)
    seed_all(rank)
    common = {"step": 2, "table": [torch.arange(3), np.ones(2), {"a", "b"}]}
    ppc.save_checkpoint(folder, pipe, ours[0], {"scheduler": ours[1].state_dict(), **common})
    expected = draws()
    advance(reference, *theirs)

    pipe = pipeline(linears(seed=1))
    optimizer, scheduler = rate_for_each_layer(pipe)
    scheduler.load_state_dict(ppc.load_checkpoint(folder, pipe, optimizer)["scheduler"])
    assert draws() == expected
    advance(pipe, optimizer, scheduler)
    assert_is_part_of(pipe, reference)

    pipe = pipeline(linears(seed=1), (1, 3))
    optimizer, _ = rate_for_each_layer(pipe)
    with refused(r"(?s)differed between the ranks.*without=\['scheduler'\]"):
        ppc.load_checkpoint(folder, pipe, optimizer)
    assert_is_part_of(pipe, linears(seed=1))
    assert not optimizer.state
    extra = ppc.load_checkpoint(folder, pipe, optimizer, without=["scheduler"])
    assert extra.keys() == common.keys() and extra["step"] == 2
    rates = [0.0025] if rank == 0 else [0.005, 0.0075, 0.01]
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(rates)
    with refused("has another `lr` for `2.weight` than for `1.weight`"):
        ppc.load_checkpoint(folder, pipe, torch.optim.AdamW(pipe.parameters()))


def muon_and_adamw(model):
    parameters = list(model.parameters())
    matrices, rest = ([p for p in parameters if (p.dim() == 2) == each] for each in (True, False))
    return [torch.optim.AdamW(rest, lr=0.01), *([torch.optim.Muon(matrices)] if matrices else [])]


def several_optimizers(rank, folder):
    def make(seed):
        return linears(2, seed).insert(0, nn.LayerNorm(4))

    pipe = pipeline(make(0), (1, 2))
    optimizers = muon_and_adamw(pipe)
    train(pipe, *optimizers)
    seed_all(5)
    ppc.save_checkpoint(folder, pipe, optimizers)
    expected = draws()
    train(pipe, *optimizers)
    trained = pipe.full_state_dict()

    pipe = pipeline(make(1), (2, 1))
    optimizers = muon_and_adamw(pipe)
    with refused("optimizer state for `1.weight`, which none of the optimizers takes"):
        ppc.load_checkpoint(folder, pipe, optimizers[0])
    with refused("and not of a SGD"):
        ppc.load_checkpoint(folder, pipe, sgd(pipe))
    ppc.load_checkpoint(folder, pipe, reversed(optimizers))
    assert draws() == expected
    train(pipe, *optimizers)
    torch.testing.assert_close(pipe.full_state_dict(), trained)


class Fails(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        if state[prefix + "bias"].ne(self.bias).any():
            raise ValueError("not this one")


def a_refusal_changes_nothing(rank, folder):
    pipe = pipeline(linears())
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.5)
    train(pipe, optimizer)
    ppc.save_checkpoint(folder / "four", pipe, optimizer)
    ppc.save_checkpoint(folder / "again", pipe, optimizer)
    if rank == 0:
        shutil.copytree(folder / "four", folder / "damaged")
        os.truncate(folder / "damaged" / "__1_0.distcp", 4000)
    dist.barrier()

    def check(net, counts, source, expectation):
        before, pipe = copy.deepcopy(net), pipeline(net, counts)
        optimizer, state = torch.optim.AdamW(pipe.parameters(), lr=0.25), torch.get_rng_state()
        with expectation:
            ppc.load_checkpoint(folder / source, pipe, optimizer)
        assert_is_part_of(pipe, before)
        assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.25
        assert torch.get_rng_state().equal(state)

    check(linears(2, 1), (1, 1), "four", refused("Unexpected key.*`2.bias` and 3 more"))
    check(linears(5, 1), (2, 3), "four", refused("Missing key.*`4.weight`"))
    wide = linears(2, 1).extend([nn.Linear(4, 8), nn.Linear(8, 4)])
    check(wide, (2, 2), "four", refused(r"`2.weight` has the shape \[8, 4\], but \[4, 4\]"))
    check(linears(4, 1), (2, 2), "damaged", refused("failed on rank 1"))
    check(linears(4, 1), (2, 2), ("four", "again")[rank], refused("the same folder"))
    failure = pytest.raises((ppc.Error, ValueError)[rank], match="not this one")
    check(linears(3, 1).append(Fails(4, 4)), (2, 2), "four", failure)

    with refused("the same folder"):
        ppc.save_checkpoint(folder / f"rank{rank}", pipe)
    with refused(r"`extra\['f'\]` cannot be pickled"):
        ppc.save_checkpoint(folder / "later", pipe, extra={"f": (lambda: 0) if rank else 0})
    assert not list(folder.glob("rank*/.metadata")) and not (folder / "later/.metadata").exists()


def adamw_with_two_groups(model):
    weights, biases = ([p for p in model.parameters() if p.dim() == each] for each in (2, 1))
    return torch.optim.AdamW([{"params": weights}, {"params": biases, "lr": 0.02}], lr=0.01)


def tied():
    net = linears(3).insert(1, nn.BatchNorm1d(4, affine=False))
    net[3].weight = net[0].weight
    net[0].bias.requires_grad_(False)
    with torch.no_grad():  # Not from a seed, which another PyTorch might turn into other values.
        for index, each in enumerate(net.parameters()):
            each.copy_(torch.arange(each.numel()).square().add(index).sin().view_as(each))
    return net


def fixed_batch():
    return tuple(torch.arange(64.0).square().cos().view(2, 8, 4))


def the_first_format_loads(rank):
    """It was saved from `tied()` on two ranks, after two steps."""
    reference, pipe = tied(), pipeline(tied(), (1, 3))
    train(reference, adamw_with_two_groups(reference), steps=4, data=fixed_batch())
    optimizer = adamw_with_two_groups(pipe)
    optimizer.param_groups[1]["lr"] = 1
    assert ppc.load_checkpoint(FIXTURE, pipe, optimizer) == {"step": 2}
    train(pipe, optimizer, data=fixed_batch())
    assert_is_part_of(pipe, reference)


def pytorchs_own_calls(rank, folder):
    pipe, whole = pipeline(linears()), linears(seed=1)
    with pytest.raises(RuntimeError, match="typo"):
        pipe.load_state_dict({**whole.state_dict(), "typo": torch.ones(1)})
    assert_is_part_of(pipe, linears())
    pipe.load_state_dict(whole.state_dict())
    assert_is_part_of(pipe, whole)

    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def state_of(pipe, optimizer):
        states = get_state_dict(pipe, optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))

    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.1)
    train(pipe, optimizer)
    dcp.save(state_of(pipe, optimizer), checkpoint_id=folder)
    pipe = pipeline(linears(), (3, 1))
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.1)
    state = state_of(pipe, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(pipe, optimizer, **state, options=options)
    train(pipe, optimizer)
    train(whole, torch.optim.AdamW(whole.parameters(), lr=0.1), steps=4)
    assert_is_part_of(pipe, whole)


class Unusual(torch.optim.Optimizer):
    """With nested state, and with state that belongs to no parameter."""

    def __init__(self, parameters, uses_norm=False):
        super().__init__(parameters, {"lr": 0.1})
        self.uses_norm = uses_norm
        self.steps = 0

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        self.steps += 1
        self.state["calls"] = self.state.get("calls", 0) + 1
        if self.uses_norm:
            self.state["norm"] = self.state.get("norm", 0) + parameters[0].grad.norm()
        for each in parameters:
            state = self.state[each]
            state.setdefault("history", {0: []})[0].append(each.grad.double() / 3)
            state["settings"] = "plain"
            each -= (sum(state["history"][0]) / (self.steps + self.state["calls"])).to(each.dtype)


def unusual_state(rank, folder):
    for uses_norm, counts in ((False, (1, 3)), (True, (2, 2))):
        pipe, reference = pipeline(linears()), linears()
        saved = Unusual(pipe.parameters(), uses_norm)
        train(pipe, saved)
        ppc.save_checkpoint(folder / str(uses_norm), pipe, saved)
        pipe = pipeline(linears(seed=1), counts)
        optimizer = Unusual(pipe.parameters(), uses_norm)
        ppc.load_checkpoint(folder / str(uses_norm), pipe, optimizer)
        state = optimizer.state[next(pipe.parameters())]
        assert (state["settings"], state["history"][0][0].dtype) == ("plain", torch.float64)
        assert optimizer.state.get("norm") == saved.state.get("norm")
        train(pipe, optimizer)
        train(reference, Unusual(reference.parameters()), steps=4)
        assert_is_part_of(pipe, reference)
    pipe = pipeline(linears(), (1, 3))
    with refused("belongs to no single parameter"):
        ppc.load_checkpoint(folder / "True", pipe, Unusual(pipe.parameters(), True))


def on_two_ranks(rank, folder):
    the_first_format_loads(rank)
    for case in (
        each_rank_gets_its_own,
        several_optimizers,
        a_refusal_changes_nothing,
        pytorchs_own_calls,
        unusual_state,
    ):
        case(rank, folder / case.__name__)


def test_saving_and_loading_on_two_ranks(tmp_path):
    run(2, on_two_ranks, tmp_path)


def sharded_over_replicas(rank, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def start(counts, seed):
        pipe = pipeline(linears(seed=seed), counts)
        replicas, _ = dist.new_subgroups(2)
        parameters = list(pipe.parameters())
        return pipe, ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, replicas, lr=0.1)

    pipe, optimizer = start((2, 2), 0)
    train(pipe, optimizer)
    optimizer.param_groups[0]["lr"] = 0.05
    seed_all(pipe.data_rank)
    ppc.save_checkpoint(folder, pipe, optimizer, {"position": 10 + pipe.data_rank})
    expected = draws()
    pipe, optimizer = start((3, 1), 1)
    assert ppc.load_checkpoint(folder, pipe, optimizer) == {"position": 10 + pipe.data_rank}
    assert draws() == expected
    train(pipe, optimizer)
    return {name: each.tolist() for name, each in pipe.full_state_dict().items()}


def test_zero_redundancy_and_values_of_each_replica(tmp_path):
    resumed = run(4, sharded_over_replicas, tmp_path)[0]
    reference, whole = linears(), linears(seed=1)
    theirs, ours = (torch.optim.AdamW(each.parameters(), lr=0.1) for each in (reference, whole))
    train(reference, theirs)
    theirs.param_groups[0]["lr"] = 0.05
    train(reference, theirs)
    with refused(r"`extra\['position'\]`"):
        ppc.load_checkpoint(tmp_path, whole, ours)
    ppc.load_checkpoint(tmp_path, whole, ours, without=["position"])
    train(whole, ours)
    for state in (whole.state_dict(), {k: torch.tensor(v) for k, v in resumed.items()}):
        torch.testing.assert_close(state, reference.state_dict())


class Wraps(torch.optim.Optimizer):
    """Its state_dict() leaves out the optimizer that does the work."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.AdamW(self.param_groups, lr=0.1)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class Nests(Wraps):
    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


@pytest.mark.parametrize("kind", [Wraps, Nests])
def test_a_wrapped_optimizer_is_saved_or_refused(kind, tmp_path):
    def listed(optimizer):
        return [optimizer, optimizer.inner] if kind is Wraps else optimizer

    first, second = linears(), linears(seed=1)
    saved, loaded = kind(first.parameters()), kind(second.parameters())
    train(first, saved)
    if kind is Wraps:
        with refused("(?s)leaves out `state` of the AdamW inside it.*pass both in a list"):
            ppc.save_checkpoint(tmp_path, first, saved)
    ppc.save_checkpoint(tmp_path, first, listed(saved))
    ppc.load_checkpoint(tmp_path, second, listed(loaded))
    for model, optimizer in ((first, saved), (second, loaded)):
        optimizer.param_groups[0]["lr"] = 0.01
        train(model, optimizer)
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_a_schedule_does_not_pass_to_other_groups(tmp_path):
    net = linears(2)
    optimizer, scheduler = rate_for_each_layer(net)
    ppc.save_checkpoint(tmp_path, net, optimizer, {"scheduler": scheduler.state_dict()})
    swapped = torch.optim.AdamW([{"params": each.parameters()} for each in reversed(net)])
    with refused("the groups have changed"):
        ppc.load_checkpoint(tmp_path, net, swapped)
    with refused("a LambdaLR is not an optimizer"):
        ppc.load_checkpoint(tmp_path, net, [optimizer, scheduler])


def one_rank_stays_away(rank, folder):
    calls = (
        lambda pipe: pipe.full_state_dict(),
        lambda pipe: ppc.load_checkpoint(FIXTURE, pipe),
        lambda pipe: ppc.save_checkpoint(folder, pipe),
    )
    culprits = []
    for missing, call in enumerate(calls):
        pipe = pipeline(tied(), (1, 1, 2), timeout=4)
        if rank != missing:
            with refused(f"timeout of 4 s: rank {missing} is missing") as caught:
                call(pipe)
            culprits.append(caught.value.culprit)
        dist.barrier()
    return culprits


def test_the_deadline_names_the_missing_rank(tmp_path):
    assert run(3, one_rank_stays_away, tmp_path) == [[1, 2], [0, 2], [0, 1]]


class Slow:
    def __reduce__(self):
        time.sleep(0.5)
        return int, ()


class SlowToSave(nn.Identity):
    def get_extra_state(self):
        return Slow()


def slow_then_different(rank, folder):
    net = linears(1).append(nn.Sequential(*(SlowToSave() for _ in range(10))))
    pipe = pipeline(net, (1, 1), timeout=4)
    ppc.save_checkpoint(folder / "slow", pipe)  # It takes longer than that, but moves on.
    pipe.full_state_dict() if rank else ppc.save_checkpoint(folder / "never", pipe)


def test_progress_extends_the_deadline_and_calls_must_match(tmp_path):
    for failure in outcomes(2, slow_then_different, tmp_path):
        assert "rank 1 is in pipe.full_state_dict, but rank 0 is in ppc.save_" in failure.text
    assert (tmp_path / "slow" / ".metadata").exists()
