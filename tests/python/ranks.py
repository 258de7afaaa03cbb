"""Starts ranks as torchrun does, but on the loopback interface, and from one warm process."""

import multiprocessing
import os
import socket
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass

import ppc
import torch
import torch.distributed as dist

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


def seat(rank, world):
    """NCCL refuses two ranks on one GPU of a host, so ranks that share one pose as hosts."""
    gpus = torch.cuda.device_count()
    if not 0 < gpus < world:
        return {"LOCAL_RANK": str(rank)}
    return {
        "LOCAL_RANK": str(rank % gpus),
        "NCCL_HOSTID": f"ppc-{os.getpid()}-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
    }


@contextmanager
def launcher(world):
    """Serves a store, and yields each rank's environment."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",  # It would listen on a fixed port.
        "OMP_NUM_THREADS": "1",
    }
    yield [{**shared, "RANK": str(rank), **seat(rank, world)} for rank in range(world)]
    del store


def _main(environment, pipe, function, arguments):
    os.environ.update(environment)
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
                process = CONTEXT.Process(
                    target=_main, args=(environment, theirs, function, arguments)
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
