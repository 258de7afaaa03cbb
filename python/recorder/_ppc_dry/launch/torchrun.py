"""Replaces torchrun's agent, which would hold a rendezvous and start one node's workers."""

import functools
import os
import string
import sys
import uuid
from collections.abc import Iterator
from typing import Any

from _ppc_dry.launch import cluster, rendezvous, tasks
from _ppc_dry.launch.host_names import LOOPBACK

_DEFAULT_PORT = "29500"


def _launcher() -> str:
    """Accelerate calls torchrun's code."""
    return "accelerate" if "accelerate.commands" in sys.modules else "torchrun"


def _port(config: Any) -> str:
    port = config.rdzv_endpoint.rpartition(":")[2]
    return port if port.isdecimal() and int(port) != 0 else _DEFAULT_PORT


def _request(config: Any, script_arguments: int) -> rendezvous.Request:
    least, most = config.min_nodes, config.max_nodes
    flags = sys.argv[1 : len(sys.argv) - script_arguments + 1]
    has_flag = any(flag.startswith(("--nn", "--standalone")) for flag in flags)
    has_nodes = has_flag or "PET_NNODES" in os.environ or _launcher() == "accelerate"
    if most == 1 and not has_nodes and cluster.own_node() is None:
        least = most = cluster.nodes()
    is_static = config.rdzv_backend == "static"
    is_local = is_static or config.rdzv_endpoint.startswith(("localhost", LOOPBACK, ":"))
    is_alone = most == 1 and (is_local or not config.rdzv_endpoint)
    place = None if is_alone else f"{_port(config)} {config.run_id} {most}"
    node_rank = int(config.rdzv_configs.get("rank", 0)) if is_static else None
    return rendezvous.Request(_launcher(), place, least, most, node_rank)


def _visible_device(local_rank: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(local_rank)
    if local_rank >= len(visible.split(",")):
        message = (
            f"torchrun has no GPU for local rank {local_rank} in CUDA_VISIBLE_DEVICES={visible}"
        )
        cluster.refuse(message, "list more GPUs there, or lower --nproc-per-node")
    return visible.split(",")[local_rank].strip()


def _local_variables(config: Any, nodes: int, local_rank: int) -> dict[str, str]:
    """As in LocalElasticAgent._start_workers, without those that depend on the node."""
    variables = {
        "LOCAL_RANK": local_rank,
        "ROLE_NAME": config.role,
        "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "WORLD_SIZE": nodes * config.nproc_per_node,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_WORLD_SIZE": nodes * config.nproc_per_node,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": _port(config),
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
        "TORCHELASTIC_RUN_ID": config.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # There is no agent to serve one.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if hasattr(config, "signals_to_handle"):
        variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] = config.signals_to_handle
    if getattr(config, "virtual_local_rank", False):
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": _visible_device(local_rank)}
    return {key: str(value) for key, value in variables.items()}


def _workers(config: Any, command: list[str], share: rendezvous.Share) -> Iterator[tasks.Task]:
    local = {i: _local_variables(config, share.nodes, i) for i in range(config.nproc_per_node)}
    logs = config.logs_specs.reify(local)  # also adds TORCHELASTIC_ERROR_FILE
    prefix = string.Template(config.log_line_prefix_template or "[${role_name}${local_rank}]:")
    streams = ((logs.stdouts, logs.tee_stdouts), (logs.stderrs, logs.tee_stderrs))
    for node_rank, node in share.own.items():
        for local_rank, variables in local.items():
            rank = node_rank * config.nproc_per_node + local_rank
            label = prefix.safe_substitute(role_name=config.role, rank=rank, local_rank=local_rank)
            ranks = {"RANK": str(rank), "ROLE_RANK": str(rank), "GROUP_RANK": str(node_rank)}
            yield tasks.Task(
                rank,
                node,
                [each.replace("${local_rank}", str(local_rank)) for each in command],
                {**os.environ, **variables, **ranks},
                *(
                    tasks.Output(label=label) if local_rank in tee else tasks.Output(to[local_rank])
                    for to, tee in streams
                ),
            )


def _launch_agent(
    real: Any, config: Any, entry: Any, args: list[Any], *more: Any, **kw: Any
) -> Any:
    if getattr(entry, "__name__", None) == "run_script_path":  # --run-path
        entry = sys.executable
    if callable(entry):
        if config.max_nodes > 1:
            message = "elastic_launch is given a function to run on several nodes"
            cluster.refuse(message, "put the function in a script, and start that with torchrun")
        return real(config, entry, args, *more, **kw)
    config.run_id = config.run_id or str(uuid.uuid4().int)
    command = [entry, *map(str, args)]

    def start_nodes(share: rendezvous.Share) -> int:
        count, devices = share.nodes * config.nproc_per_node, cluster.devices(config.nproc_per_node)
        job = tasks.Job(share.job, _launcher(), count, share.nodes, devices)
        return tasks.run(job, _workers(config, command, share))

    script_arguments = sum(each not in ("-u", "-m") for each in args)
    if rendezvous.run(_request(config, script_arguments), start_nodes) != 0:
        sys.exit(1)  # ChildFailedError would be reported as a fault of its own.
    return {}


def install(api: Any) -> None:
    api.launch_agent = functools.partial(_launch_agent, api.launch_agent)
