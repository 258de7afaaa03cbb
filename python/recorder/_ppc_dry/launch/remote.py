"""Stands in for ssh, pdsh and mpirun. Their commands run here, each on a pretended node."""

from __future__ import annotations

import collections
import os
import shutil

from _ppc_dry.launch import cluster, flags, host_lists, tasks

_SSH = flags.Flags(
    "ssh",
    " ".join(f"{letter}/{letter}" for letter in "BbcDEeFIiJLlmOoPpQRSWw"),
    " ".join(f"{letter}/{letter}" for letter in "46AaCfGgKkMNnqsTtVvXxYy"),
)
_PDSH = flags.Flags("pdsh", "w/w x/x f/f l/l t/t u/u R/R", "S/S N/N b/b k/k")
# How many values each of Open MPI's flags takes. They have one dash or two.
_MPI_VALUES = {
    **dict.fromkeys(("allow-run-as-root", "oversubscribe", "tag-output", "report-bindings"), 0),
    **dict.fromkeys(("timestamp-output", "display-map", "use-hwthread-cpus", "q", "v"), 0),
    **dict.fromkeys(("n", "np", "c", "N", "npernode", "ppn", "H", "host", "hostfile", "x"), 1),
    **dict.fromkeys(("machinefile", "map-by", "bind-to", "rank-by", "prefix", "timeout"), 1),
    **dict.fromkeys(("mca", "gmca", "prtemca"), 2),
}


def _log_in() -> list[str]:
    """Returns the command that starts the remote shell."""
    cluster.assume("a command under ssh or pdsh keeps the variables of its caller")
    for name in ("PPC_DRY_JOB", "PPC_DRY_TASK", "PPC_DRY_TASKS", "PPC_DRY_TASK_PID"):
        os.environ.pop(name, None)
    if os.path.isdir(os.path.expanduser("~")):
        os.chdir(os.path.expanduser("~"))
    return [shutil.which("bash") or "/bin/sh"]


def ssh(words: list[str]) -> int:
    given, rest = _SSH.parse(words)
    if not rest:
        cluster.refuse("ssh is given no host", "name one after its flags")
    later, command = _SSH.parse(rest[1:])
    given |= later
    if "N" in given or ("f" in given and os.fork() != 0):  # a tunnel, or the background
        return 0
    if "n" in given or "f" in given:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ["PPC_DRY_NODE"] = str(host_lists.node_for(rest[0].rpartition("@")[2]))
    tasks.become(_log_in() + (["-c", " ".join(command)] if command else []))


def _lines(program: str, path: str) -> list[list[str]]:
    try:
        with open(path) as file:
            return [words for line in file if (words := line.partition("#")[0].split())]
    except OSError as error:
        cluster.refuse(f"{program} cannot read {path}: {error.strerror}", "name a file of hosts")


def pdsh(words: list[str]) -> int:
    given, command = _PDSH.parse(words)
    listed = given.get("w", "").removeprefix("ssh:")
    if listed.startswith("^"):
        listed = ",".join(line[0] for line in _lines("pdsh", listed[1:]))
    excluded = host_lists.expand(given.get("x", ""))
    hosts = [host for host in host_lists.expand(listed) if host not in excluded]
    if not hosts or not command:
        cluster.refuse("pdsh is given no hosts or no command", "write pdsh -w HOSTS COMMAND")
    shell, started = _log_in(), []
    for number, host in enumerate(hosts):
        line = " ".join(command).replace("%n", str(number)).replace("%h", host)
        output = tasks.Output(label="" if "N" in given else f"{host}: ")
        node = host_lists.node_for(host)
        started.append(
            tasks.Task(number, node, [*shell, "-c", line], {**os.environ}, output, output)
        )
    job = tasks.Job(cluster.new_job_id("pdsh"), "pdsh", len(hosts), len(hosts), cluster.devices())
    status = tasks.run(job, started)
    return status if "S" in given else 0


def _mpi_flags(words: list[str]) -> tuple[dict[str, str], list[str]]:
    given, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        name, equals, value = rest.pop(0).lstrip("-").partition("=")
        if name not in _MPI_VALUES:
            message = f"mpirun has the flag --{name}, which a dry run does not know"
            cluster.refuse(message, "leave it out, or start the job with torchrun or srun")
        if not equals:
            value, rest = " ".join(rest[: _MPI_VALUES[name]]), rest[_MPI_VALUES[name] :]
        given[name] = value
        if name == "x" and "=" in value:
            os.environ.update([value.partition("=")[::2]])
    if not rest or ":" in rest:
        cluster.refuse("a dry run needs mpirun to have one command", "name one after its flags")
    return given, rest


def _mpi_slots(given: dict[str, str], count: int) -> list[int]:
    """Of each node."""
    ppr = given.get("map-by", "").split(":")
    per_node = ppr[1] if ppr[0] == "ppr" and ppr[2:3] == ["node"] else None
    per_node = given.get("N") or given.get("npernode") or given.get("ppn") or per_node
    slots: dict[str, int] = collections.defaultdict(int)
    for host in host_lists.expand(given.get("H") or given.get("host") or ""):
        name, _, number = host.partition(":")
        slots[name] += flags.count("mpirun", "--host", number or "1")
    path = given.get("hostfile") or given.get("machinefile")
    for name, *settings in _lines("mpirun", path) if path else ():
        numbers = [each[len("slots=") :] for each in settings if each.startswith("slots=")]
        slots[name] += flags.count("mpirun", "slots", numbers[0]) if numbers else cluster.devices()
    nodes = len(slots) or int(os.environ.get("SLURM_JOB_NUM_NODES", cluster.nodes(0)))
    if per_node:
        each = flags.count("mpirun", "--npernode", per_node)
        return [each] * (nodes or -(-count // each) or 1)
    nodes = nodes or 1
    return list(slots.values()) or [-(-count // nodes) or cluster.devices()] * nodes


def mpirun(words: list[str]) -> int:
    given, command = _mpi_flags(words)
    asked = given.get("np") or given.get("n") or given.get("c")
    count = flags.count("mpirun", "-np", asked) if asked else 0
    slots = _mpi_slots(given, count)
    places = [(node, local) for node, size in enumerate(slots) for local in range(size)]
    if count > len(places):
        message = f"mpirun is to start {count} processes, but its hosts have {len(places)} slots"
        cluster.refuse(message, "list more hosts or slots", "world-size-mismatch")
    places = places[: count or None]
    sizes = collections.Counter(node for node, _ in places)
    cluster.assume("mpirun's processes use its variables, and do not call MPI itself")
    started = []
    for rank, (node, local) in enumerate(places):
        numbers = {"RANK": rank, "SIZE": len(places), "LOCAL_RANK": local, "NODE_RANK": local}
        numbers["LOCAL_SIZE"] = sizes[node]
        variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in numbers.items()}
        started.append(tasks.Task(rank, node, command, os.environ | variables))
    devices = cluster.devices(sizes[0] if sizes[0] > 1 else cluster.DEFAULT_DEVICES)
    job = tasks.Job(cluster.new_job_id("mpirun"), "mpirun", len(places), len(sizes), devices)
    return tasks.run(job, started)
