"""A pipeline on real processes gives what one process gives."""

import copy
import gc
import json
import threading
import time
import weakref
from collections import namedtuple

import ppc
import pytest
import torch
import torch.nn.functional as F
from ppc._base import core
from ranks import assert_same_gradients, run
from torch import nn

SCHEDULES = [name.lower() for name in core.schedule_names()]
JOB = {"pipeline": 2, "micro": 4, "accumulation": 8}


def blocks(count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(count)))


def batch(rows=32, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 16, generator=generator), torch.randn(rows, 16, generator=generator)


def pipeline(layers, loss_fn=F.mse_loss, example=None, capture=(), options=(), **settings):
    model = ppc.capture(layers, loss_fn, example or batch(), **dict(capture))
    return ppc.Pipeline(ppc.compile(model, **JOB | settings), layers, loss_fn, **dict(options))


def backward(reference, x, y, loss_fn=F.mse_loss):
    loss = loss_fn(reference(x), y)
    loss.backward()
    return loss.detach()


def ten_lines(rank, replicas):
    layers, loss_fn, reference = list(blocks()), F.mse_loss, blocks()
    whole = batch(32 * replicas)
    x, y = (each.chunk(replicas)[rank % replicas] for each in whole)

    model = ppc.capture(layers, loss_fn, example=(x, y))
    plan = ppc.compile(model, pipeline=2, micro=4, accumulation=8, schedule="zb_v")
    pipe = ppc.Pipeline(plan, layers, loss_fn)
    optimizer = torch.optim.AdamW(pipe.parameters())
    expected = torch.optim.AdamW(reference.parameters())
    for _ in range(3):
        loss = pipe.train_step(x, y)
        torch.testing.assert_close(loss, backward(reference, *whole))
        names = assert_same_gradients(pipe, reference)
        for each in (optimizer, expected):
            each.step()
            each.zero_grad()
    return pipe.pipeline_rank, pipe.data_rank, sorted({name[0] for name in names})


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_ten_lines(replicas):
    assert run(2 * replicas, ten_lines, replicas) == [
        (stage, replica, layers)
        for stage, layers in enumerate((["0", "3"], ["1", "2"]))
        for replica in range(replicas)
    ]


def every_schedule(rank):
    def tied():
        layers = blocks(5)
        layers[3][0].weight = layers[0][0].weight
        return layers

    reference, (x, y) = tied(), batch(27)
    loss = backward(reference, x, y)
    model = ppc.capture(tied(), F.mse_loss, (x, y))
    for schedule in SCHEDULES:
        plan = ppc.compile(model, **JOB, schedule=schedule, recompute=[1])
        with ppc.Pipeline(plan, tied(), F.mse_loss) as pipe:
            torch.testing.assert_close(pipe.train_step(x, y), loss)
            assert_same_gradients(pipe, reference)


def test_every_schedule_with_ties_and_a_short_batch():
    run(2, every_schedule)


def accumulation_and_evaluation(rank):
    layers, reference = blocks(), blocks()
    for each in (layers, reference):
        each[3].append(nn.Dropout(0.5))
    pipe = pipeline(layers, eval_micro=3)
    x, y = batch(61)
    loss, outputs = pipe.eval_step(x, y, return_outputs=True)
    assert layers[3].training
    with torch.no_grad():
        expected = reference.eval()(x)
    torch.testing.assert_close(loss, F.mse_loss(expected, y))
    torch.testing.assert_close(outputs, expected if pipe.has_outputs else None)
    parts = pipe.eval_step([x[:3], x[3:5]], [y[:3], y[3:5]], return_outputs=True)[1]
    torch.testing.assert_close(parts, [expected[:3], expected[3:5]] if pipe.has_outputs else None)

    pipe.eval()
    first = pipe.train_step(x[:32], y[:32], total_weight=61)
    pipe.eval_step(x, y)
    second = pipe.train_step(
        x[32:] if rank == 0 else None, y[32:] if rank else None, total_weight=61
    )
    torch.testing.assert_close(first + second, backward(reference, x, y))
    assert_same_gradients(pipe, reference)
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    with pytest.raises(ppc.Error, match=r"pipe\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(pipe.parameters(), 0.01)
    torch.testing.assert_close(pipe.clip_grad_norm_(0.01), norm)
    assert norm > 0.01
    assert_same_gradients(pipe, reference)


def test_accumulation_evaluation_and_clipping():
    run(2, accumulation_and_evaluation)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens_over_replicas(rank):
    def language_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 20))

    def microbatch(rows, length):
        labels = torch.randint(20, (rows, length))
        return torch.randint(20, (rows, length)), labels.masked_fill(labels < 8, -100)

    layers, reference = language_model(), language_model()
    shares = [[microbatch(4, 9), microbatch(2, 3), microbatch(4, 12)], [microbatch(1, 7)]]
    s = ppc.Dim("s", 1, 12)
    capture = {"dynamic": {"x": {1: s}, "y": {1: s}}}
    pipe = pipeline(layers, token_loss, shares[0][0], capture, {"mean_over": "tokens"})
    every = shares[0] + shares[1]
    logits = torch.cat([reference(x).flatten(0, 1) for x, _ in every])
    expected = F.cross_entropy(logits, torch.cat([y.flatten() for _, y in every]))
    expected.backward()
    own = shares[pipe.data_rank]
    torch.testing.assert_close(pipe.train_step(own), expected.detach())
    assert_same_gradients(pipe, reference)
    torch.testing.assert_close(pipe.evaluate(own), expected.detach())


def test_tokens_in_microbatches_of_different_lengths_over_uneven_replicas():
    run(4, tokens_over_replicas)


Passed = namedtuple("Passed", "hidden mask scale")


class Front(nn.Linear):
    def forward(self, features, mask):
        return Passed(super().forward(features).view(4, 16), mask, 3)


class Back(nn.Linear):
    def forward(self, passed):
        return {"out": super().forward(passed.hidden.view(4, 16)) * passed.mask * passed.scale}


class LearnedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, output, y):
        return F.mse_loss(output["out"] * self.weight, y)


def structures_and_padding(rank):
    torch.manual_seed(0)
    layers, loss_fn = nn.Sequential(Front(16, 16), Back(16, 16)), LearnedLoss()
    reference = copy.deepcopy(layers)
    reference.loss_fn = copy.deepcopy(loss_fn)
    (x, y), mask = batch(6), batch(6, seed=2)[0] > 0
    pipe = pipeline(layers, loss_fn, ({"features": x, "mask": mask}, y), last_batch="pad")
    hidden = F.linear(F.linear(x, *reference[0].parameters()), *reference[1].parameters())
    expected = reference.loss_fn({"out": hidden * mask * 3}, y)
    expected.backward()
    torch.testing.assert_close(pipe.train_step({"mask": mask, "features": x}, y), expected.detach())
    outputs = pipe.eval_step({"mask": mask, "features": x}, y, return_outputs=True)[1]
    assert outputs is None or outputs["out"].shape == (6, 16)
    return assert_same_gradients(pipe, reference)


def test_structures_a_loss_with_parameters_and_padding_for_fixed_layers():
    assert run(2, structures_and_padding)[1] == ["1.weight", "1.bias", "loss_fn.weight"]


def mixed_precision(rank):
    x, y = batch()
    reference = blocks()
    with torch.autocast("cpu", torch.bfloat16):
        expected = F.mse_loss(reference(x), y)
    expected.backward()
    pipe = pipeline(blocks(), capture={"autocast": torch.bfloat16}, schedule="zb_v")
    assert str(pipe.plan.model.layers[0].outputs[0]) == "bf16[b, 16]"
    torch.testing.assert_close(pipe.train_step(x, y), expected.detach())
    assert_same_gradients(pipe, reference, rtol=0.02, atol=2e-4)

    pipe = pipeline(blocks(), capture={"autocast": torch.float16})
    optimizer, scaler = (
        torch.optim.SGD(pipe.parameters(), lr=0),
        ppc.GradScaler(2.0**26, growth_interval=1),
    )
    decisions = []
    while True not in decisions:
        optimizer.zero_grad()
        for half in (slice(16), slice(16, 32)):
            pipe.train_step(x[half], y[half], total_weight=32, loss_scale=scaler.scale)
        decisions.append(scaler.step(pipe, optimizer))
    assert_same_gradients(pipe, reference, rtol=0.02, atol=2e-4)
    assert scaler.scale == 2.0 ** (28 - len(decisions))

    optimizer = torch.optim.SGD(pipe.parameters(), lr=1)
    before = copy.deepcopy(pipe.state_dict())
    if rank == 0:
        next(pipe.parameters()).grad[0, 0] = torch.inf
    assert not scaler.step(pipe, optimizer)
    torch.testing.assert_close(pipe.state_dict(), before)
    return decisions


def test_autocast_and_loss_scaling():
    first, second = run(2, mixed_precision)
    assert first == second and first[0] is False


def meta_and_empty(rank):
    with torch.device("meta"):
        empty = [blocks(), blocks()]
    losses = []
    for layers, counts in zip(empty, ([1, 3], [3, 1]), strict=True):
        pipe = pipeline(layers, layers_per_stage=counts)
        assert [not each[0].weight.is_meta for each in layers] == [
            (index >= counts[0]) == rank for index in range(4)
        ]
        losses.append(float(pipe.train_step(*batch())))
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)

    pipe = pipeline(nn.Sequential(nn.Linear(16, 16), nn.Tanh()))
    optimizer = torch.optim.AdamW(pipe.parameters())
    pipe.train_step(*batch())
    optimizer.step()
    assert len(pipe.state_dict()) == (2, 0)[rank]


def test_meta_layers_and_a_rank_with_no_parameters():
    run(2, meta_and_empty)


def frees_the_rest(rank):
    layers = list(blocks())
    alive = [weakref.ref(layer[0].weight) for layer in layers]
    pipe = pipeline(layers)
    del layers
    gc.collect()
    pipe.train_step(*batch())
    return [each() is not None for each in alive]


def test_a_rank_keeps_only_its_own_layers():
    assert run(2, frees_the_rest) == [[True, True, False, False], [False, False, True, True]]


def profiled(rank, folder):
    layers = blocks()
    model = ppc.capture(layers, F.mse_loss, batch(4), profile=True)
    plan = ppc.compile(model, **JOB, schedule="auto")
    plan.save(folder / f"{rank}.pb")
    pipe = ppc.Pipeline(ppc.load_plan(folder / f"{rank}.pb"), layers, F.mse_loss, trace=True)
    torch.testing.assert_close(pipe.train_step(*batch()), backward(blocks(), *batch()))
    pipe.write_trace(folder / "trace.json")
    assert plan.simulate().step_seconds * 1e6 > 8 * model.costs(4)[0].forward_us
    return plan.digest


def test_ranks_agree_on_measured_costs_and_run_a_saved_plan(tmp_path):
    first, second = run(2, profiled, tmp_path)
    assert first == second
    assert json.loads((tmp_path / "trace.json").read_text())


def waits_for_a_thread(rank, signal_file):
    """Rank 0 starts only after a thread of rank 1 has run, while rank 1 was inside its step."""
    pipe = pipeline(blocks(), options={"timeout": 30})
    if rank == 1:
        threading.Timer(0.3, signal_file.touch).start()
    while rank == 0 and not signal_file.exists():
        time.sleep(0.01)
    pipe.train_step(*batch())


def test_other_threads_run_while_a_rank_waits(tmp_path):
    run(2, waits_for_a_thread, tmp_path / "signal")


def test_one_process_needs_no_launcher():
    layers, reference = blocks(), blocks()
    pipe = pipeline(layers, pipeline=1, world_size=1)
    torch.testing.assert_close(pipe.train_step(*batch()), backward(reference, *batch()))
    assert len(assert_same_gradients(pipe, reference)) == 8
    pipe.close()
    with pytest.raises(ppc.Error, match="closed"):
        pipe.train_step(*batch())
