"""Small jobs for the GPU tests, and their references in plain PyTorch."""

import os

import ppc
import torch
from split.test_transformers import batch
from train.test_pipeline import token_loss

JOB = {"pipeline": 2, "micro": 2, "accumulation": 4}


def device():
    """The one that ppc should choose."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def capture(whole, longest=16, **options):
    s = ppc.Dim("s", 1, longest)
    return ppc.capture(
        ppc.split(whole), token_loss, batch(), dynamic={"x": {1: s}, "y": {1: s}}, **options
    )


def pipeline(model, whole, **settings):
    pipe = ppc.Pipeline(ppc.compile(model, **JOB | settings), ppc.split(whole), token_loss)
    assert {each.device for each in pipe.parameters()} == {device()}
    return pipe


def backward(reference, x, y, autocast=None):
    x = {name: each.to(device()) for name, each in x.items()}
    with torch.autocast(device().type, autocast, enabled=autocast is not None):
        loss = token_loss(reference.to(device())(**x, use_cache=False).logits, y.to(device()))
    loss.backward()
    return loss.detach().cpu()


def gradient_error(pipe, reference):
    """Of all this rank's gradients together, relative to their norm."""
    expected = dict(reference.named_parameters(remove_duplicate=False))
    pairs = [(each.grad, expected[name].grad) for name, each in pipe.named_parameters()]
    ours, theirs = (
        torch.cat([g.flatten().double() for g in side]) for side in zip(*pairs, strict=True)
    )
    return float((ours - theirs).norm() / theirs.norm())
