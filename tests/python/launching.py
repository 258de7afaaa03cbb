"""Stands in for torchrun, on the loopback interface. It needs no build of ppc."""

import os
import socket
from contextlib import contextmanager

import torch
import torch.distributed as dist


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
