"""Compares a step of `ppc.parallelize` with one process."""

import copy

import ppc
import torch

JOB = {"micro": 2, "accumulation": 3}


def start(model, example, **options):
    """The pipeline, and a copy of the model for one process."""
    reference = copy.deepcopy(model)
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else None
    return ppc.parallelize(
        model, example=example, **{"pipeline": world, **JOB, **options}
    ), reference


def assert_same_step(pipe, reference, loss, expected):
    """`expected` has yet to run its backward pass. A gradient of None counts as zero."""
    reference.zero_grad()
    expected.backward()
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-5)
    theirs = dict(reference.named_parameters(remove_duplicate=False))
    largest = max(each.grad.abs().max() for each in theirs.values() if each.grad is not None)
    assert largest > 0
    for name, parameter in pipe.named_parameters():
        ours, wanted = (
            torch.zeros_like(parameter) if each.grad is None else each.grad
            for each in (parameter, theirs[name])
        )
        torch.testing.assert_close(
            ours, wanted, rtol=1e-3, atol=1e-5 * float(largest), msg=lambda x, n=name: f"{n}: {x}"
        )
    pipe.zero_grad()


def accumulated(losses, counts):
    return sum(each * count for each, count in zip(losses, counts, strict=True)) / sum(counts)


def join():
    """So that `start` knows the world."""
    torch.distributed.init_process_group("gloo")
