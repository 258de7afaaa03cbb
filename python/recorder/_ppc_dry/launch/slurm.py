"""Stands in for sbatch, srun and scontrol. Nothing is submitted."""

from __future__ import annotations

import collections
import itertools
import json
import os
import shlex
from collections.abc import Iterator

from _ppc_dry import hub
from _ppc_dry.launch import cluster, flags, host_lists, host_names, slurm_flags, tasks

_JOB_ID = "1"
_ALLOCATION = "PPC_DRY_ALLOCATION"  # the flags of the batch job that this runs in, as JSON
_IN_BATCH = "PPC_DRY_IN_BATCH"
_VARIABLE_OF = {
    "account": "SLURM_JOB_ACCOUNT",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "job-name": "SLURM_JOB_NAME",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "partition": "SLURM_JOB_PARTITION",
}
_ALWAYS_EXPORTED = ("SLURM", "PPC_", "LD_PRELOAD", "PYTHONPATH", "PATH", "HOME", "USER")


def _set(**variables: object) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})


def _placement(given: dict[str, str], size: slurm_flags.Size, nodes: int) -> list[int]:
    """For each task, the position of its node."""
    count = slurm_flags.tasks_for(size, nodes)
    if count > (size.tasks_per_node or count) * nodes:
        message = f"Slurm cannot place {count} tasks on {nodes} nodes"
        cluster.refuse(message, "make --ntasks, --nodes and --ntasks-per-node agree")
    cyclic = [task % nodes for task in range(count)]
    return cyclic if given.get("distribution", "").startswith("cyclic") else sorted(cyclic)


def _tasks_per_node(placement: list[int]) -> str:
    runs = itertools.groupby(collections.Counter(placement).values())
    lengths = ((count, len(list(run))) for count, run in runs)
    return ",".join(f"{count}(x{times})" if times > 1 else f"{count}" for count, times in lengths)


def _describe(given: dict[str, str], size: slurm_flags.Size, nodes: int) -> None:
    """Sets the variables that a batch script and a step both have."""
    placement = _placement(given, size, nodes)
    devices = slurm_flags.devices_for(size, nodes)
    _set(**{variable: given[flag] for flag, variable in _VARIABLE_OF.items() if flag in given})
    _set(SLURM_NNODES=nodes, SLURM_TASKS_PER_NODE=_tasks_per_node(placement))
    _set(SLURM_GPUS_ON_NODE=devices, PPC_DRY_DEVICES=devices)
    _set(SLURM_CPUS_ON_NODE=placement.count(0) * _cpus_per_task(given))
    if size.tasks or size.tasks_per_node:
        _set(SLURM_NTASKS=len(placement), SLURM_NPROCS=len(placement))


def _cpus_per_task(given: dict[str, str]) -> int:
    return flags.count("Slurm's", "--cpus-per-task", given.get("cpus-per-task", "1"))


def _allocate(program: str, given: dict[str, str], name: str) -> None:
    size = slurm_flags.size_of(program, given)
    nodes = slurm_flags.nodes_for(size)
    _set(**{_ALLOCATION: json.dumps({**given, "nodes": str(nodes)} if nodes else given)})
    if not nodes and program == "srun":
        cluster.assume("Slurm gives the job one node; `ppc dry-run --nodes` gives it more")
    nodes = nodes or 1
    for variable in [each for each in os.environ if each.startswith("SLURM")]:
        del os.environ[variable]  # ppc itself may run in a real job.
    hosts = host_lists.compress(list(range(nodes)))
    _set(SLURM_JOB_ID=_JOB_ID, SLURM_JOBID=_JOB_ID, SLURM_JOB_NAME=os.path.basename(name))
    _set(SLURM_JOB_NODELIST=hosts, SLURM_NODELIST=hosts, SLURM_JOB_NUM_NODES=nodes)
    _set(SLURM_SUBMIT_DIR=os.getcwd(), SLURM_SUBMIT_HOST="node0", SLURM_CLUSTER_NAME="dry-run")
    _set(SLURM_PROCID=0, SLURM_LOCALID=0, SLURM_NODEID=0, SLURMD_NODENAME="node0")
    _describe(given, size, nodes)
    if "array" in given:
        first = "".join(itertools.takewhile(str.isdecimal, given["array"]))
        _set(SLURM_ARRAY_JOB_ID=_JOB_ID, SLURM_ARRAY_TASK_ID=first)
        cluster.assume(f"the other jobs of the array behave like job {first}")


def _export(listed: str, keep_all: bool) -> None:
    items = listed.split(",")
    if not keep_all and "ALL" not in items:
        for name in list(os.environ):
            if name not in items and not name.startswith(_ALWAYS_EXPORTED):
                del os.environ[name]
    for name, equals, value in (item.partition("=") for item in items):
        if equals:
            os.environ[name] = value


def _change_folder(program: str, given: dict[str, str]) -> None:
    try:
        os.chdir(given.get("chdir", "."))
    except OSError as error:
        message = f"{program} --chdir {given['chdir']}: {error.strerror}"
        cluster.refuse(message, "name a folder that exists on this machine")


def _read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError as error:
        cluster.refuse(f"sbatch cannot read {path}: {error.strerror}", "name the batch script")


def run_in_allocation(words: list[str]) -> int:
    """Runs the command `words[1:]`, which names the batch script `words[0]`, as sbatch would."""
    given = slurm_flags.directives(_read(words[0]))
    _allocate("sbatch", given, words[0])
    _export(given.get("export", ""), keep_all=True)
    if given:
        _set(**{_IN_BATCH: 1})
    tasks.become(words[1:])


def sbatch(words: list[str]) -> int:
    given, rest = slurm_flags.parse("sbatch", words)
    if "wrap" in given:
        script = f"#!/bin/sh\n{given['wrap']}\n"
    else:
        script = _read(rest[0] if rest else "/dev/stdin")
    if not script.startswith("#!"):
        cluster.refuse(
            "sbatch needs a script that starts with #!", "add a line such as #!/bin/bash"
        )
    given = slurm_flags.directives(script) | given
    print(_JOB_ID if "parsable" in given else f"Submitted batch job {_JOB_ID}", flush=True)
    if _IN_BATCH in os.environ:  # A job that submits its own successor would never end.
        cluster.assume("a job that the batch job submits is not run")
        return 0
    _allocate("sbatch", given, rest[0] if rest else "sbatch")
    _export(given.get("export", ""), keep_all=True)
    _set(**{_IN_BATCH: 1})
    _change_folder("sbatch", given)
    if "parsable" in given:
        os.dup2(2, 1)  # The caller reads the job's id from standard output.
    copy = os.path.join(hub.folder(), cluster.new_job_id("slurm_script"))  # Slurm runs one, too.
    with open(copy, "w", errors="surrogateescape") as file:
        file.write(script)
    interpreter = shlex.split(script.splitlines()[0].removeprefix("#!"))
    tasks.become([*interpreter, copy, *rest[1:]])


def _inherit(given: dict[str, str], allocation: dict[str, str]) -> dict[str, str]:
    """A step's flags, completed by those of its job."""
    own = slurm_flags.size_of("srun", given)
    dropped = {"nodelist", "export", "chdir", "array", "exclude"}
    if own.tasks_per_node or (own.nodes and "ntasks-per-node" in allocation):
        dropped.add("ntasks")
    if own.nodes:
        dropped.add("nodes")
    if own.tasks:
        dropped.add("ntasks-per-node")
    return {name: value for name, value in allocation.items() if name not in dropped} | given


def _nodes_of_step(given: dict[str, str], size: slurm_flags.Size, allocated: int) -> list[int]:
    count = slurm_flags.nodes_for(size) or 1
    count = min(count, size.tasks or count)
    if allocated and count > allocated:
        message = f"srun asks for {count} nodes, but its job has {allocated}"
        cluster.refuse(message, "give sbatch as many nodes", "world-size-mismatch")
    named, excluded = (
        [host_lists.node_for(host) for host in host_lists.expand(given.get(flag, ""))]
        for flag in ("nodelist", "exclude")
    )
    relative = given.get("relative", "0")
    first = 0 if relative == "0" else flags.count("srun", "--relative", relative)
    others = (node for node in itertools.count(first) if node not in named + excluded)
    return sorted(itertools.islice(itertools.chain(named, others), count))


def _step_tasks(
    command: list[str], nodes: list[int], placement: list[int], is_labelled: bool
) -> Iterator[tasks.Task]:
    on_node = collections.defaultdict(list)
    for task, position in enumerate(placement):
        on_node[position].append(task)
    for task, position in enumerate(placement):
        variables = {
            "SLURM_PROCID": str(task),
            "SLURM_LOCALID": str(on_node[position].index(task)),
            "SLURM_NODEID": str(position),
            "SLURM_GTIDS": ",".join(map(str, on_node[position])),
            "SLURMD_NODENAME": host_names.name_of(nodes[position]),
        }
        width = len(str(len(placement) - 1))
        output = tasks.Output(label=f"{task:{width}}: " if is_labelled else "")
        yield tasks.Task(task, nodes[position], command, os.environ | variables, output, output)


def _show_gpus(given: dict[str, str], size: slurm_flags.Size, devices: int) -> None:
    """As where Slurm confines a task to its GPUs, which then count from 0."""
    is_bound = size.gpus_per_task and given.get("gpu-bind") != "none"
    if size.gpus or size.gpus_per_node or size.gpus_per_task:
        visible = range(size.gpus_per_task if is_bound else devices)
        _set(CUDA_VISIBLE_DEVICES=",".join(map(str, visible)))


def srun(words: list[str]) -> int:
    own, command = slurm_flags.parse("srun", words)
    if not command:
        cluster.refuse("srun is given no command", "name the program after its flags")
    allocation = json.loads(os.environ.get(_ALLOCATION, "{}"))
    given = _inherit(own, allocation)
    if "nodes" not in allocation:  # Nothing has said how large the job is, so this step does.
        _allocate("srun", given, os.environ.get("SLURM_JOB_NAME", command[0]))
        given.pop("exclude", None)
    size = slurm_flags.size_of("srun", given)
    nodes = _nodes_of_step(given, size, int(allocation.get("nodes", 0)))
    placement = _placement(given, size, len(nodes))
    _export(given.get("export", "ALL"), keep_all=False)
    _change_folder("srun", given)
    _describe(given, size._replace(tasks=len(placement)), len(nodes))
    devices = int(os.environ["PPC_DRY_DEVICES"])
    _show_gpus(given, size, devices)
    job = tasks.Job(cluster.new_job_id("srun"), "srun", len(placement), len(nodes), devices)
    with cluster.shared_list("steps") as steps:
        _set(SLURM_STEP_ID=len(steps), SLURM_STEPID=len(steps))
        steps.append(job.id)
    _set(SLURM_STEP_NODELIST=host_lists.compress(nodes), SLURM_STEP_NUM_NODES=len(nodes))
    _set(SLURM_STEP_NUM_TASKS=job.tasks, SLURM_STEP_TASKS_PER_NODE=_tasks_per_node(placement))
    _set(SLURM_LAUNCH_NODE_IPADDR=host_names.LOOPBACK, SLURM_SRUN_COMM_HOST=host_names.LOOPBACK)
    return tasks.run(job, _step_tasks(command, nodes, placement, "label" in given))


def scontrol(words: list[str]) -> int:
    if words[:1] == ["show"] and words[1:2] in (["hostname"], ["hostnames"]):
        listed = " ".join(words[2:]) or os.environ.get("SLURM_JOB_NODELIST", "")
        for host in host_lists.expand(listed):
            print(host)
    else:
        cluster.assume(f"`scontrol {' '.join(words[:2])}` does nothing and prints nothing")
    return 0
