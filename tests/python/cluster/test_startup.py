"""Where ppc starts torch.distributed: restarts on one store, and the sockets that it opens."""

import contextlib
import os
import socket
import time

import ppc
import pytest
import torch
import torch.distributed as dist
from launching import launcher
from ppc._cluster.store import _family, confine_to_loopback, listening_address, meet
from ranks import outcomes, run
from torch import nn


def train():
    """Returns the open pipeline, after checking a step against one process."""
    torch.manual_seed(0)
    layers, x, loss_fn = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.randn(4, 4), nn.MSELoss()
    expected = loss_fn(nn.Sequential(*layers)(x), x).detach()
    plan = ppc.compile(ppc.capture(layers, loss_fn, (x, x)), pipeline=2, micro=2, accumulation=2)
    pipe = ppc.Pipeline(plan, layers, loss_fn, startup_timeout=60)
    torch.testing.assert_close(pipe.train_step(x, x), expected)
    return pipe


def attempt(rank, port, fate):
    # Only the node that failed counts a restart.
    count = rank if fate == "finish" else 0
    os.environ.update(MASTER_PORT=port, TORCHELASTIC_RESTART_COUNT=str(count))
    time.sleep(0.5 * (rank == 0))  # Rank 1 first finds only what earlier attempts left.
    pipe = train()
    if fate == "finish":
        return pipe.pipeline_rank
    os._exit(1)


def test_a_restart_on_the_same_store_trains():
    with launcher(2) as environments:
        port = environments[0]["MASTER_PORT"]
        assert [each.kind for each in outcomes(2, attempt, port, "die")] == ["killed"] * 2
        assert run(2, attempt, port, "finish") == [0, 1]


def start_with_another_model(rank):
    layers, x, loss_fn = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.ones(4, 4), nn.MSELoss()
    plan = ppc.compile(ppc.capture(layers, loss_fn, (x, x)), pipeline=2, micro=2, accumulation=2)
    layers[0] = nn.Linear(4, 4, bias=rank == 0)
    with pytest.raises(ppc.Error) as caught:
        ppc.Pipeline(plan, layers, loss_fn, startup_timeout=60)
    dist.barrier()  # The refusing rank lives on, as one that handles the error would.
    return str(caught.value)


def test_all_ranks_hear_of_a_model_that_one_refuses():
    other, own = run(2, start_with_another_model)
    cause = own.partition("\n")[0].rpartition(": ")[2]
    assert "rank 1" in other
    assert cause in other


def test_an_offer_of_a_crashed_attempt_is_not_taken():
    store = dist.HashStore()

    def once(done):
        if not done():
            raise TimeoutError

    for rank in (1, 0, 1):  # Each dies at its first wait.
        with pytest.raises(TimeoutError):
            meet(store, rank, 2, once)
    assert store.add("ppc/group/1/arrived", 0) == 1


def listening_addresses():
    addresses = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(descriptor))) as each:
                is_listening = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listening and each.family != socket.AF_UNIX:
                    addresses.add(each.getsockname()[:2])
    return addresses


def serve_from_rank_0(rank, host, port):
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"], os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    with train():
        return listening_addresses(), os.environ["GLOO_SOCKET_IFNAME"]


@pytest.mark.parametrize(("host", "address"), [("localhost", "127.0.0.1"), ("::1", "::1")])
def test_a_job_on_loopback_listens_nowhere_else(host, address):
    try:
        with socket.create_server((address, 0), family=_family(address)) as probe:
            port = probe.getsockname()[1]
    except OSError:
        pytest.skip(f"this machine has no {address}")
    results = run(2, serve_from_rank_0, host, port)
    assert (address, port) in results[0][0]
    for addresses, interface in results:
        assert {each for each, _ in addresses} <= {"127.0.0.1", "::1"} and interface == "lo"


@pytest.mark.parametrize(
    ("host", "addresses", "one_node", "expected"),
    [
        ("192.0.2.1", ["192.0.2.1"], False, "192.0.2.1"),
        ("127.0.0.2", ["127.0.0.2"], False, "127.0.0.2"),
        ("0:0::1", ["::1"], False, "::1"),
        ("localhost", ["::1", "127.0.0.1"], False, "127.0.0.1"),
        ("head", ["2001:db8::1", "192.0.2.1"], False, "192.0.2.1"),
        ("head", ["2001:db8::1"], False, "2001:db8::1"),
        ("head", ["127.0.1.1"], True, "127.0.1.1"),
        ("head", ["127.0.1.1"], False, None),
        ("head", ["192.0.2.1", "198.51.100.1"], False, None),
    ],
)
def test_the_address_to_listen_on(monkeypatch, host, addresses, one_node, expected):
    found = [(0, 0, 0, "", (each, 0)) for each in addresses]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert listening_address(host, one_node) == expected


def test_one_remote_rank_keeps_the_transports_off_loopback(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    store = dist.HashStore()
    for host in ("192.0.2.1", "127.0.0.1"):
        confine_to_loopback(store, host, 2, lambda done: None)
    assert not os.environ
