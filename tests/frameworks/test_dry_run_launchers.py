"""DeepSpeed's and Accelerate's launchers give each rank of a dry run what they would have."""

import os
import re
import sys
from pathlib import Path

import pytest

TASK = """import os, sys
names = os.environ["SHOW"].split()
words = [*(os.environ.get(name, "-") for name in names), os.uname().nodename, *sys.argv[1:]]
os.write(1, ("said " + " ".join(words) + "\\n").encode())
"""
ACCELERATE_CONFIG = """compute_environment: LOCAL_MACHINE
distributed_type: {kind}
num_machines: 2
num_processes: 4
machine_rank: 0
main_process_ip: node0
main_process_port: 29400
{more}
"""


@pytest.fixture
def said(ppc, monkeypatch):
    """Runs a command line, and returns the variables `show` of each task, with its arguments."""
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    ppc.write("task.py", TASK)

    def run(command, show):
        monkeypatch.setenv("SHOW", show)
        done = ppc.run("dry-run", "--", *command.split(), status=None, timeout=300)
        lines = sorted(re.findall(r"^said (.*)$", done.stderr, re.MULTILINE))
        assert lines, done.stdout + done.stderr
        return lines

    return run


def test_deepspeed_follows_its_hostfile_filter_and_variables(ppc, said):
    ppc.write("hosts", "node0 slots=4\nnode1 slots=4\nnode2 slots=4\n")
    ppc.write(".deepspeed_env", "EXTRA=given\n")
    command = "deepspeed --hostfile hosts --include node0:2,3@node1:0,1 task.py x"
    assert said(command, "RANK WORLD_SIZE CUDA_VISIBLE_DEVICES MASTER_ADDR EXTRA") == [
        "0 4 2,3 127.0.0.1 given node0 --local_rank=0 x",
        "1 4 2,3 127.0.0.1 given node0 --local_rank=1 x",
        "2 4 0,1 127.0.0.1 given node1 --local_rank=0 x",
        "3 4 0,1 127.0.0.1 given node1 --local_rank=1 x",
    ]


def test_deepspeed_needs_no_hostfile(said):
    command = "deepspeed --hostfile absent --num_nodes 2 --num_gpus 1 --no_local_rank --module task"
    assert said(command, "RANK CROSS_RANK LOCAL_SIZE") == ["0 0 1 node0", "1 1 1 node1"]


def test_deepspeed_without_ssh_starts_one_node_under_srun(ppc, said):
    ppc.write("hosts", "node0 slots=1\nnode1 slots=1\n")
    ppc.write("node.sh", "deepspeed -H hosts --no_ssh --node_rank $SLURM_NODEID task.py")
    assert said("srun -N2 sh node.sh", "RANK SLURM_NODEID") == [
        "0 0 node0 --local_rank=0",
        "1 1 node1 --local_rank=0",
    ]


def test_accelerate_starts_every_machine(said):
    machines = "--num_machines 2 --machine_rank 0 --main_process_ip node0"
    command = f"accelerate launch --multi_gpu {machines} --num_processes 4 task.py"
    assert said(command, "RANK LOCAL_RANK") == [f"{i} {i % 2} node{i // 2}" for i in range(4)]


@pytest.mark.parametrize(
    ("kind", "more", "variable"),
    [
        ("FSDP", "fsdp_config: {fsdp_version: 2}", "FSDP_VERSION"),
        (
            "DEEPSPEED",
            "deepspeed_config: {zero_stage: 2, deepspeed_hostfile: hosts}",
            "ACCELERATE_DEEPSPEED_ZERO_STAGE",
        ),
    ],
)
def test_accelerate_follows_its_config_file(ppc, said, kind, more, variable):
    ppc.write("hosts", "node0 slots=2\nnode1 slots=2\n")
    ppc.write("config.yaml", ACCELERATE_CONFIG.format(kind=kind, more=more))
    lines = said("accelerate launch --config_file config.yaml task.py", f"RANK {variable}")
    assert lines == [f"{rank} 2 node{rank // 2}" for rank in range(4)]
