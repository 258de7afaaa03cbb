"""The flags of srun and sbatch, and the nodes, tasks and GPUs that they ask for."""

from __future__ import annotations

import math
import re
import shlex
from typing import NamedTuple

from _ppc_dry import hub
from _ppc_dry.launch import cluster, flags, host_lists

_WITH_VALUE = """
    account/A acctg-freq array/a batch bb bbf begin/b chdir/D cluster-constraint clusters/M comment
    constraint/C container container-env container-id container-image container-mounts
    container-name container-save container-workdir core-spec/S cores-per-socket cpu-bind cpu_bind
    cpu-freq cpus-per-gpu cpus-per-task/c deadline delay-boot dependency/d distribution/m
    environment epilog error/e exclude/x export export-file extra extra-node-info/B gid gpu-bind
    gpu-freq gpus/G gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input/i
    job-name/J jobid licenses/L mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu
    mincpus mpi msg-timeout network nodefile/F nodelist/w nodes/N ntasks/n ntasks-per-core
    ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output/o partition/p prefer priority
    profile prolog qos/q relative/r reservation segment signal slurmd-debug sockets-per-node
    switches task-epilog task-prolog tasks-per-node thread-spec threads/T threads-per-core time/t
    time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey wrap
"""
_WITHOUT_VALUE = """
    bcast container-entrypoint container-mount-home container-readonly container-remap-root
    container-writable contiguous disable-status/X exact exclusive get-user-env hold/H ignore-pbs
    immediate/I kill-on-bad-exit/K kill-on-invalid-dep label/l multi-prog nice no-allocate/Z
    no-container-entrypoint no-container-mount-home no-container-remap-root no-kill/k no-requeue
    overcommit/O overlap oversubscribe/s parsable preserve-env/E propagate pty quiet/Q
    quit-on-interrupt reboot requeue resv-ports spread-job test-only unbuffered/u use-min-nodes
    verbose/v version/V
"""
_SRUN = flags.Flags("srun", _WITH_VALUE + " wait/W", _WITHOUT_VALUE)
_SBATCH = flags.Flags("sbatch", _WITH_VALUE, _WITHOUT_VALUE + " wait/W")


def parse(program: str, words: list[str]) -> tuple[dict[str, str], list[str]]:
    words = [word[:2] if word in ("-K0", "-K1") else word for word in words]
    given, rest = (_SRUN if program == "srun" else _SBATCH).parse(words)
    if "tasks-per-node" in given:
        given["ntasks-per-node"] = given.pop("tasks-per-node")
    if any("container" in name or name == "environment" for name in given):
        cluster.assume("the job runs with this machine's programs, not in its container")
    if "multi-prog" in given or rest[:1] in ([":"], ["hetjob"]):
        message = f"{program} starts a heterogeneous job, which a dry run cannot"
        cluster.refuse(message, "start one script that chooses its work by SLURM_PROCID")
    return given, rest


def directives(script: str) -> dict[str, str]:
    """Slurm reads #SBATCH lines up to the first command."""
    given: dict[str, str] = {}
    for number, line in enumerate(script.splitlines(), 1):
        if line.startswith("#SBATCH"):
            try:
                words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                cluster.refuse(f"line {number} of the batch script: {error}", "correct that line")
            if words and words[0].startswith("--") and "=" not in words[0]:
                words = [f"{words[0]}={' '.join(words[1:])}"]  # No command can follow here.
            given |= parse("sbatch", words)[0]
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return given


class Size(NamedTuple):
    """What flags ask for; 0 where they do not say."""

    nodes: int
    tasks: int
    tasks_per_node: int
    gpus: int
    gpus_per_node: int
    gpus_per_task: int


def size_of(program: str, given: dict[str, str]) -> Size:
    def number(name: str) -> int:  # the last of MIN-MAX, or of TYPE:COUNT
        if name not in given:
            return 0
        return flags.count(program, f"--{name}", re.split(r"(?<=\d)-|:", given[name])[-1])

    gres = re.search(r"\bgpu(?::[^,]*?)??(?::(\d+))?(?:,|$)", given.get("gres", ""))
    return Size(
        number("nodes") or len(host_lists.expand(given.get("nodelist", ""))),
        number("ntasks"),
        number("ntasks-per-node"),
        0 if given.get("gpus") == "0" else number("gpus"),
        number("gpus-per-node") or (int(gres[1] or 1) if gres else 0),
        0 if given.get("gpus-per-task") == "0" else number("gpus-per-task"),
    )


def nodes_for(size: Size) -> int:
    """0 if neither the flags nor ppc's own tell."""
    if size.nodes:
        return size.nodes
    if size.tasks and size.tasks_per_node:
        return math.ceil(size.tasks / size.tasks_per_node)
    gpus = size.gpus or size.tasks * (size.gpus_per_task or 1)
    return cluster.nodes(math.ceil(gpus / (size.gpus_per_node or cluster.devices())))


def tasks_for(size: Size, nodes: int) -> int:
    gpus = size.gpus or size.gpus_per_node * nodes
    by_gpus = gpus // size.gpus_per_task if size.gpus_per_task else 0
    return size.tasks or size.tasks_per_node * nodes or by_gpus or nodes


def devices_for(size: Size, nodes: int) -> int:
    tasks = math.ceil(tasks_for(size, nodes) / nodes)
    asked = size.gpus_per_node or math.ceil(size.gpus / nodes) or size.gpus_per_task * tasks
    guess = tasks if tasks > 1 else cluster.DEFAULT_DEVICES  # A lone task starts the others.
    return int(hub.settings()["devices_per_node"] or asked or guess)
