"""A pipeline on CUDA tensors and NCCL gives what plain PyTorch gives on the GPU."""

import functools

import ppc
import pytest
import torch
import torch.nn.functional as F
from on_device import backward, capture, device, gradient_error, pipeline
from ranks import assert_same_gradients, run
from split.test_transformers import adamw, batch, make, train
from torch import nn

BF16 = torch.bfloat16


def follows_one_process(rank, family, schedule, replicas):
    reference, (x, y) = make(family), batch(7 * replicas)
    loss = backward(reference, x, y)
    with pipeline(capture(make(family)), make(family), schedule=schedule) as pipe:
        rows = slice(pipe.data_rank, None, replicas)
        share = {name: each[rows] for name, each in x.items()}, y[rows]
        torch.testing.assert_close(pipe.train_step(*share), loss)
        assert_same_gradients(pipe, reference)
        torch.testing.assert_close(pipe.eval_step(*share), loss)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.01), norm.cpu())
        assert_same_gradients(pipe, reference)
        return gradient_error(pipe, reference)


@pytest.mark.parametrize(
    ("family", "schedule", "replicas"),
    [("gpt2", "one_f_one_b", 2), ("gpt2", "zb_v", 1), ("llama", "interleaved", 1)],
)
def test_loss_gradients_evaluation_and_clipping(family, schedule, replicas, figure):
    errors = run(2 * replicas, follows_one_process, family, schedule, replicas)
    figure("gradients off by {:.0e}", max(errors))


def in_16_bits(rank, weights, autocast):
    def llama():
        return make("llama", head_dim=64).to(weights)

    model, errors = capture(llama(), 128, autocast=autocast), []
    with pipeline(model, llama(), schedule="zb_v") as pipe:
        for length in (9, 128):
            reference, (x, y) = llama(), batch(length=length)
            pipe.zero_grad()
            loss = pipe.train_step(x, y, loss_scale=256.0)
            pipe.clip_grad_norm_(1e9)
            assert float(loss) == pytest.approx(
                float(backward(reference, x, y, autocast)), rel=0.01
            )
            errors.append(gradient_error(pipe, reference))
    return errors


@pytest.mark.parametrize(
    ("weights", "autocast"), [(torch.float32, BF16), (torch.float32, torch.float16), (BF16, None)]
)
def test_grouped_query_attention_in_16_bits(weights, autocast, figure):
    errors = [error for each in run(2, in_16_bits, weights, autocast) for error in each]
    figure("gradients off by {:.1%}", *errors)
    assert all(error < 0.03 for error in errors)


def with_dropout(rank):
    def noisy():
        return make("llama", attention_dropout=0.5)

    model, losses, gradients = capture(noisy()), [], []
    for settings in ({}, {"recompute": True}):
        with pipeline(model, noisy(), layers_per_stage=[2, 3], **settings) as pipe:
            losses.append([float(pipe.train_step(*batch())) for _ in range(2)])
            gradients.append([each.grad for each in pipe.parameters()])
    assert losses[0] == losses[1] and losses[0][0] != losses[0][1]
    torch.testing.assert_close(gradients[0], gradients[1])


def test_recomputation_draws_the_same_masks():
    run(2, with_dropout)


def large_messages(rank):
    """Each is 32 MiB, many times NCCL's buffers."""

    def layers():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(4)))

    reference = layers().to(device())
    x, y = torch.randn(2, 4 * 32768, 256).to(device())
    loss = F.mse_loss(reference(x), y)
    loss.backward()
    model = ppc.capture(layers(), F.mse_loss, (x[:2], y[:2]))
    plan = ppc.compile(model, pipeline=2, micro=32768, accumulation=4, schedule="zb_v")
    with ppc.Pipeline(plan, layers(), F.mse_loss) as pipe:
        torch.testing.assert_close(pipe.train_step(x, y), loss.detach().cpu())
        return gradient_error(pipe, reference)


def test_large_messages(figure):
    errors = run(2, large_messages)
    figure("32 MiB each; gradients off by {:.0e}", max(errors))
    assert all(error < 1e-4 for error in errors)


def resumes(rank, folder):
    reference, model = make("gpt2").to(device()), capture(make("gpt2"))
    expected = train(functools.partial(backward, reference), adamw(reference), 4)
    with pipeline(model, make("gpt2"), schedule="zb_v") as pipe:
        optimizer = adamw(pipe)
        losses = train(pipe.train_step, optimizer, 2)
        ppc.save_checkpoint(folder, pipe, optimizer)
    with torch.device("meta"):
        empty = make("gpt2")
    with pipeline(model, empty) as pipe:
        optimizer = adamw(pipe)
        ppc.load_checkpoint(folder, pipe, optimizer)
        losses += train(pipe.train_step, optimizer, 2)
        whole = pipe.full_state_dict()
    assert losses == pytest.approx(expected, abs=1e-4)
    if rank == 0:
        torch.testing.assert_close(
            whole["lm_head.weight"], reference.lm_head.weight.cpu(), atol=1e-4, rtol=0
        )
    return max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))


def test_a_checkpoint_resumes_under_another_schedule(tmp_path, figure):
    figure("resumed; losses off by {:.0e}", max(run(2, resumes, tmp_path / "saved")))
