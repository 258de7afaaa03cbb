"""When one rank fails, it keeps its own exception, and every other rank learns which it was."""

import os
import signal
import threading
import time

import ppc
import pytest
import torch
import torch.nn.functional as F
from ranks import outcomes
from torch import nn
from train.test_pipeline import JOB, batch, blocks, pipeline


def raise_deep_inside(*_):
    raise ZeroDivisionError("on purpose")


def raises(rank, where):
    layers = blocks()
    pipe = pipeline(layers)
    if where == "forward":
        layers[3].register_forward_hook(raise_deep_inside)
    else:
        layers[3][0].weight.register_hook(raise_deep_inside)
    try:
        pipe.train_step(*batch())
    finally:
        assert all(each.grad is None for each in pipe.parameters())


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_keeps_its_traceback(where):
    other, own = outcomes(2, raises, where)
    assert own.kind == "ZeroDivisionError"
    assert "in raise_deep_inside" in own.traceback and "in raises" in own.traceback
    assert (other.kind, other.culprit) == ("Error", 1)
    assert "on purpose" in other.text


def interrupted(rank, done):
    pipe = pipeline(blocks())
    if rank == 1:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    while rank == 0 and not done.exists():
        time.sleep(0.01)
    try:
        pipe.train_step(*batch())
    finally:
        done.touch()


def test_ctrl_c_ends_a_wait(tmp_path):
    other, own = outcomes(2, interrupted, tmp_path / "done")
    assert own.kind == "KeyboardInterrupt"
    assert other.culprit == 1 and "interrupted" in other.text


def waits_for_a_late_rank(rank, where, done):
    if where == "profile":
        torch.distributed.init_process_group("gloo")
    while rank == 1 and not done.exists():
        time.sleep(0.01)
    if rank == 1:
        return
    layers = blocks()
    plan = ppc.compile(ppc.capture(layers, F.mse_loss, batch(1)), **JOB)
    try:
        if where != "timeout":
            threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        if where == "profile":
            ppc.capture(layers[:1], F.mse_loss, batch(1), profile=True)
        ppc.Pipeline(plan, layers, F.mse_loss, startup_timeout=0.5 if where == "timeout" else 600)
    finally:
        done.touch()


@pytest.mark.parametrize("where", ["start", "profile", "timeout"])
def test_a_wait_for_a_late_rank_can_end(tmp_path, where):
    own, _ = outcomes(2, waits_for_a_late_rank, where, tmp_path / "done")
    assert "not all 2 ranks" in own.text if where == "timeout" else own.kind == "KeyboardInterrupt"


def waits_after_compiling(rank):
    pipeline([nn.BatchNorm1d(16)], pipeline=1, last_batch="drop")
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    threading.Event().wait()


def test_the_solver_leaves_ctrl_c_as_it_was():
    assert outcomes(1, waits_after_compiling)[0].kind == "KeyboardInterrupt"


def killed(rank):
    pipe = pipeline(blocks())
    pipe.train_step(*batch())
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    pipe.train_step(*batch())


def test_a_killed_rank_is_named():
    assert outcomes(2, killed)[0].culprit == 1


def misused(rank, how):
    x, y = batch()
    pipe = pipeline(blocks(), micro=4 + (rank if how == "plan" else 0))
    if how == "data" and rank == 1:
        x = [x[:4], x[4:8]]
    pipe.train_step(x, y)


def test_bad_arguments_and_other_plans_stop_all_ranks():
    for outcome in outcomes(2, misused, "data"):
        assert outcome.kind == "Error" and "x is a list of 2 microbatches" in outcome.text
    for outcome in outcomes(2, misused, "plan"):
        assert "loaded another plan" in outcome.text


@pytest.fixture(scope="module")
def model():
    return ppc.capture(blocks(), F.mse_loss, batch())


def alone(model, layers=None, **options):
    plan = ppc.compile(model, **JOB | {"pipeline": 1, "world_size": 1})
    return ppc.Pipeline(plan, layers or blocks(), F.mse_loss, **options)


def tied_later():
    layers = blocks()
    layers[1][0].bias = layers[0][0].bias
    return layers


def under_autocast(pipe):
    with torch.autocast("cpu"):
        pipe.train_step(*batch())


def without_reset():
    layers = blocks()
    layers[0][1].register_buffer("gain", torch.ones(1, device="meta"))
    return ppc.capture(layers, F.mse_loss, batch()), layers


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (
            lambda m: ppc.Pipeline(ppc.compile(m, **JOB, world_size=2), blocks(), F.mse_loss),
            "torchrun",
        ),
        (lambda m: ppc.Pipeline(m, blocks(), F.mse_loss), "not a plan"),
        (lambda m: alone(m, blocks(3)), "the plan has 4 layers"),
        (lambda m: alone(m, tied_later()), "no such tie"),
        (lambda m: alone(*without_reset()), "reset_parameters"),
        (lambda m: alone(m, mean_over="words"), "mean_over"),
        (lambda m: alone(m).train_step(*batch(33)), "9 microbatches"),
        (lambda m: alone(m).train_step(batch()[0].double(), batch()[1]), "f64"),
        (lambda m: alone(m).train_step(batch()[0]), "`y` of microbatch 0 is missing"),
        (lambda m: under_autocast(alone(m)), "captured with None"),
        (lambda m: alone(m)(batch()[0]), "train_step"),
    ],
)
def test_misuse(model, action, text):
    with pytest.raises(ppc.Error, match=text):
        action(model)


def test_a_layer_that_changed_since_capture_is_caught(model):
    layers = blocks()
    layers[1].register_forward_hook(lambda module, inputs, output: (output, output))
    with pytest.raises(ppc.Error) as raised:
        alone(model, layers).train_step(*batch())
    assert raised.value.code == "arity-mismatch"
