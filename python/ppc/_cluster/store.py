"""The store on which ppc starts torch.distributed. The executor's launch.cc has the same rules."""

import errno
import ipaddress
import os
import socket
from collections.abc import Callable

import torch.distributed as dist

Wait = Callable[[Callable[[], bool]], None]  # polls a condition until it holds


def is_served_by_launcher() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _resolve(host: str) -> list[str]:
    """Its IPv4 addresses, or else its IPv6 ones. A client of the store tries both kinds."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
    return [each for each in addresses if ":" not in each] or addresses


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def listening_address(host: str, one_node: bool) -> str | None:
    """None where other nodes may know this one by an address that cannot be told from here."""
    addresses = _resolve(host)
    if not addresses:
        return None
    is_numeric = ":" in host or host in addresses
    if one_node or is_numeric or host.partition(".")[0] == "localhost":
        return addresses[0]
    # Debian gives a machine's own name 127.0.1.1, which is not what the others resolve it to.
    return addresses[0] if len(addresses) == 1 and not _is_loopback(addresses[0]) else None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _listen(host: str, port: int, one_node: bool) -> int | None:
    """None leaves it to TCPStore, which listens on every interface."""
    address = listening_address(host, one_node)
    if address is None:
        return None
    try:
        listener = socket.create_server(
            (address, port), family=_family(address), backlog=socket.SOMAXCONN
        )
    except OSError as error:
        # An address that is not this machine's is forwarded to it, as by NAT. A port in use may
        # be an earlier store of this process, which TCPStore shares; any other it refuses.
        if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
            return None
        raise
    return listener.detach()


def connect(host: str, port: int, serves: bool, one_node: bool) -> dist.Store:
    return dist.TCPStore(
        host,
        port,
        is_master=serves,
        timeout=dist.constants.default_pg_timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=_listen(host, port, one_node) if serves else None,
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )


def meet(store: dist.Store, rank: int, world: int, wait: Wait) -> dist.Store:
    """Waits for all ranks, and gives them a part of the store that nothing has used.

    torchrun's store keeps the keys of a crashed attempt, and its nodes count restarts differently.
    So each rank draws a ticket, and takes rank 0's offer only if that was made after the draw.
    """
    board = dist.PrefixStore("ppc/group", store)
    attempt = board.add("attempts", 1) if rank == 0 else _await_offer(board, wait)
    fresh = dist.PrefixStore(str(attempt), board)
    fresh.add("arrived", 1)

    def all_arrived() -> bool:
        # Read first, so that the offer covers no ticket of a rank that has gone on from here.
        tickets = board.add("tickets", 0) if rank == 0 else 0
        if fresh.add("arrived", 0) >= world:
            return True
        if rank == 0:
            board.set("offer", f"{attempt} {tickets}")
        return False

    wait(all_arrived)
    return fresh


def _await_offer(board: dist.Store, wait: Wait) -> int:
    ticket = board.add("tickets", 1)

    def offer() -> list[int]:
        return [int(each) for each in board.get("offer").split()]

    wait(lambda: board.check(["offer"]) and offer()[1] >= ticket)
    return offer()[0]


def confine_to_loopback(store: dist.Store, host: str, world: int, wait: Wait) -> None:
    """If all ranks reach the store over loopback, Gloo and NCCL need listen nowhere else."""
    addresses = _resolve(host)
    store.add("remote", int(not addresses or not all(map(_is_loopback, addresses))))
    store.add("located", 1)
    wait(lambda: store.add("located", 0) >= world)
    if store.add("remote", 0) == 0:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
