"""Starts ranks as torchrun does, but on the loopback interface, and from one warm process."""

import multiprocessing
import os
import random
import time
import traceback
from dataclasses import dataclass

import ppc
import torch
from launching import launcher
from seeding import seed

DEADLINE_SECONDS = 240
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "ppc",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
    ]
)


@dataclass
class Failure:
    kind: str
    text: str
    traceback: str
    culprit: int | None


def _main(environment, own_seed, pipe, function, arguments):
    os.environ.update(environment)
    seed(own_seed)
    torch.set_num_threads(1)
    try:
        result = function(int(environment["RANK"]), *arguments)
    except BaseException as error:
        culprit = error.culprit if isinstance(error, ppc.Error) else None
        result = Failure(type(error).__name__, str(error), traceback.format_exc(), culprit)
    pipe.send(result)


def _collect(pipe, deadline):
    assert pipe.poll(max(0, deadline - time.monotonic())), "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return Failure("killed", "", "", None)


def outcomes(world, function, *arguments):
    """What `function(rank, *arguments)` returned on each rank, or a Failure."""
    processes, pipes = [], []
    with launcher(world) as environments:
        try:
            for environment in environments:
                ours, theirs = CONTEXT.Pipe(duplex=False)
                # As under torchrun, no two ranks and no two launches start from one seed.
                process = CONTEXT.Process(
                    target=_main, args=(environment, random.random(), theirs, function, arguments)
                )
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            deadline = time.monotonic() + DEADLINE_SECONDS
            return [_collect(pipe, deadline) for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()


def run(world, function, *arguments):
    results = outcomes(world, function, *arguments)
    failures = [each.traceback or each.kind for each in results if isinstance(each, Failure)]
    assert not failures, "\n".join(failures)
    return results


def assert_same_gradients(pipe, reference, **tolerances):
    expected = dict(reference.named_parameters())
    names = [name for name, _ in pipe.named_parameters()]
    assert names
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(
            parameter.grad,
            expected[name].grad,
            msg=lambda text, name=name: f"{name}: {text}",
            **tolerances,
        )
    return names
