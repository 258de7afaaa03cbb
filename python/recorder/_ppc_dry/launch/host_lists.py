"""Lists of hosts, such as `node[0-3],login`, and the pretended nodes that they stand for."""

from __future__ import annotations

import re

from _ppc_dry.launch import cluster, host_names

_RANGES = re.compile(r"\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]")


def expand(text: str) -> list[str]:
    hosts = []
    for item in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", text):
        ranges = _RANGES.search(item)
        if ranges is None:
            hosts.append(item)
            continue
        for each in ranges[1].split(","):
            first, _, last = each.partition("-")
            for number in range(int(first), int(last or first) + 1):
                digits = str(number).zfill(len(first))
                hosts += expand(item[: ranges.start()] + digits + item[ranges.end() :])
    return hosts


def compress(nodes: list[int]) -> str:
    if len(nodes) > 1 and nodes == list(range(nodes[0], nodes[-1] + 1)):
        return f"node[{nodes[0]}-{nodes[-1]}]"
    return ",".join(map(host_names.name_of, nodes))


def node_for(host: str) -> int:
    """The names of real hosts become nodes in the order in which the run first uses them."""
    if host in ("localhost", host_names.LOOPBACK):
        return cluster.own_node() or 0
    node = host_names.node_of(host)
    if node is not None:
        return node
    with cluster.shared_list("hosts") as hosts:
        if host not in hosts:
            hosts.append(host)
        return hosts.index(host)
