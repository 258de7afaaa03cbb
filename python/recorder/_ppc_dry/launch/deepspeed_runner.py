"""Lets DeepSpeed's launcher plan every node's processes here, in place of ssh and pdsh."""

import base64
import collections
import contextlib
import importlib
import json
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from _ppc_dry.launch import cluster, host_names, rendezvous, tasks


class _PlannedError(Exception):
    """Leaves a node's launcher before it waits for its processes."""


def _planned(flags: list[str], node_rank: int, count: int) -> list[tuple[Any, ...]]:
    """The command, variables and log file that DeepSpeed gives each process of a node."""
    launch: Any = importlib.import_module("deepspeed.launcher.launch")
    processes = []

    def note(command: list[str], env: dict[str, str], stdout: Any = None, **_: Any) -> Any:
        processes.append((list(command), dict(env), tasks.Output(stdout.name if stdout else "")))
        if len(processes) == count:
            raise _PlannedError
        return types.SimpleNamespace(pid=0)

    launch.subprocess = types.SimpleNamespace(Popen=note)
    sys.argv = [launch.__file__, f"--node_rank={node_rank}", *flags]
    launch.logger.disabled = True  # It would report processes that it has not started.
    with contextlib.suppress(_PlannedError):
        launch.main()
    return processes


class _Runner:
    """Makes `runner.main` prepare a launch without ssh, and then takes over."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._real_parse_args = runner.parse_args
        self._real_fetch_hostfile = runner.fetch_hostfile
        self._args: Any = None
        self._is_one_per_node = False

    def parse_args(self, *given: Any, **named: Any) -> Any:
        args = self._args = self._real_parse_args(*given, **named)
        if args.autotuning:
            cluster.refuse("deepspeed --autotuning measures real GPUs", "leave that flag out")
        if args.elastic_training:
            cluster.assume("deepspeed --elastic_training keeps all of its nodes")
        if args.launcher.lower() != "pdsh":
            cluster.assume(f"deepspeed --launcher {args.launcher} gives the variables of pdsh")
            args.no_local_rank = True
        self._is_one_per_node = args.no_ssh
        if not args.no_ssh or (args.node_rank < 0 and cluster.own_node() is None):
            args.node_rank = 0
        args.no_ssh, args.master_addr = True, host_names.LOOPBACK
        args.elastic_training = args.bind_cores_to_rank = args.save_pid = False
        self._runner.subprocess = types.SimpleNamespace(Popen=self._launch)
        return args

    def fetch_hostfile(self, path: str) -> Any:
        if os.path.isfile(path) or self._args is None:
            return self._real_fetch_hostfile(path)
        nodes = self._args.num_nodes
        if nodes < 1:
            nodes = cluster.nodes() if cluster.own_node() is None else 1
        if nodes == 1:
            return self._real_fetch_hostfile(path)
        cluster.assume(f"the hostfile {path}, which is missing here, lists {nodes} nodes")
        slots = cluster.devices()
        return collections.OrderedDict((host_names.name_of(i), slots) for i in range(nodes))

    def _export_to_nodes(self) -> None:
        os.environ["PYTHONPATH"] = os.getcwd() + ":" + os.environ.get("PYTHONPATH", "")
        for folder in self._runner.DEEPSPEED_ENVIRONMENT_PATHS:
            path = os.path.join(folder, self._runner.DEEPSPEED_ENVIRONMENT_NAME)
            if not os.path.isfile(path):
                continue
            with open(path) as file:
                for number, line in enumerate(file, 1):
                    name, equals, value = line.partition("=")
                    if not equals:
                        message = f"{path}:{number}: deepspeed fails on a line without `=`"
                        cluster.refuse(message, "write NAME=VALUE on each line")
                    if name.strip().isidentifier():
                        os.environ[name.strip()] = os.path.expandvars(value.strip().strip("\"'"))

    def _launch(self, command: list[str], **_: Any) -> NoReturn:
        flags = command[command.index("deepspeed.launcher.launch") + 1 :]
        flags.remove(f"--node_rank={self._args.node_rank}")
        world = json.loads(base64.urlsafe_b64decode(flags[0].removeprefix("--world_info=")))
        slots: list[list[int]] = list(world.values())

        def processes(share: rendezvous.Share) -> Iterator[tasks.Task]:
            for node_rank, node in share.own.items():
                for words, variables, log in _planned(flags, node_rank, len(slots[node_rank])):
                    yield tasks.Task(int(variables["RANK"]), node, words, variables, log, log)

        def start_nodes(share: rendezvous.Share) -> int:
            devices = cluster.devices(max(map(max, slots)) + 1)
            job = tasks.Job(share.job, "deepspeed", sum(map(len, slots)), len(slots), devices)
            return tasks.run(job, processes(share))

        nodes = len(slots)
        if nodes > 1 and self._is_one_per_node:
            place = f"deepspeed {self._args.master_port} {nodes}"
            request = rendezvous.Request("deepspeed", place, nodes, nodes, self._args.node_rank)
            sys.exit(rendezvous.run(request, start_nodes))
        if nodes > 1 or self._args.force_multi:
            self._export_to_nodes()
        own = {0: cluster.own_node() or 0} if nodes == 1 else {i: i for i in range(nodes)}
        sys.exit(start_nodes(rendezvous.Share(cluster.new_job_id("deepspeed"), nodes, own)))


def install(runner: Any) -> None:
    ours = _Runner(runner)
    runner.parse_args, runner.fetch_hostfile = ours.parse_args, ours.fetch_hostfile
