"""What each task of a dry run is given, and that sharing their imports changes nothing."""

import json
import re
import shlex
import sys
import textwrap
import venv

import pytest

TORCHRUN = f"{sys.executable} -m torch.distributed.run"
# One write, so that the tasks' lines do not mix.
SAY = """
import json, os
def say(**facts):
    os.write(1, ("said " + json.dumps(facts) + "\\n").encode())
"""


def write(ppc, name, text):
    ppc.write(name, textwrap.dedent(text).lstrip("\n"))


def output(ppc, *words):
    """Most of these jobs have no ranks, so the verdict is of no interest."""
    return ppc.run("dry-run", *words, status=None).stderr


def shell(ppc, script, *flags):
    write(ppc, "job.sh", script)
    return output(ppc, *flags, "--", "bash", "job.sh")


def said(text):
    return sorted(re.findall(r"^said (.*)$", text, re.MULTILINE))


def facts(text):
    return sorted(map(json.loads, said(text)), key=lambda each: each["task"])


def echo(words):
    return "sh -c " + shlex.quote(f'echo "said {words}"')


def refusal(ppc, script):
    write(ppc, "job.sh", script)
    report = json.loads(
        ppc.run("dry-run", "--format=json", "--", "bash", "job.sh", status=None).stdout
    )
    (error,) = [each for each in report["diagnostics"] if each["severity"] == "error"]
    return error


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """One without PyTorch, whose fork servers start at once."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


# torchrun


def test_one_torchrun_starts_every_node(ppc):
    ranks = "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $(hostname)"
    task = echo(ranks + " $MASTER_ADDR:$MASTER_PORT $ROLE_NAME $PPC_DRY_DEVICES")
    flags = "--nnodes 1:2 --nproc-per-node 2 --node-rank 1 --master-addr node7 --master-port 1234"
    assert said(shell(ppc, f"{TORCHRUN} {flags} --role trainer --no-python {task}")) == [
        f"{rank}/4 {rank % 2}/2 {rank // 2} node{rank // 2} 127.0.0.1:1234 trainer 2"
        for rank in range(4)
    ]


def test_torchrun_takes_the_cluster_from_ppc_and_tees_the_chosen_ranks(ppc):
    flags = "--nproc-per-node gpu --tee 3 --local-ranks-filter 1 --no-python"
    text = shell(ppc, f"{TORCHRUN} {flags} {echo('$RANK')}", "--nodes=2", "--devices-per-node=3")
    assert sorted(re.findall(".*said.*", text)) == ["[default1]:said 1", "[default1]:said 4"]


def test_a_torchrun_for_each_node_starts_the_job_once(ppc):
    script = f"""
        for node in 0 1; do
            {TORCHRUN} --nnodes 2 --node-rank $node --no-python {echo("$RANK")} &
        done
        wait
    """
    assert said(shell(ppc, script)) == ["0", "1"]


def test_the_old_launcher_passes_the_local_rank_and_a_failure_spares_the_others(ppc):
    write(ppc, "task.py", SAY + "import sys\nsay(task=sys.argv[1:])\nsys.exit('=0' in sys.argv[1])")
    launch = f"{sys.executable} -m torch.distributed.launch --nproc-per-node 2 -m task x"
    text = shell(ppc, f"{launch} || echo failed")
    assert [each["task"] for each in facts(text)] == [[f"--local-rank={i}", "x"] for i in (0, 1)]
    assert "failed\n" in text


def test_under_srun_each_torchrun_starts_its_own_node(ppc):
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint $head:29500 --rdzv-id $RANDOM"
    task = echo("$RANK $SLURM_NODEID $PPC_DRY_DEVICES $PPC_DRY_JOB")
    script = f"""
        #!/bin/bash
        #SBATCH --nodes=3 --gpus-per-node=4
        head=$(srun -N1 -n1 -w "$(scontrol show hostnames | head -1)" hostname --ip-address)
        srun {TORCHRUN} --nnodes $SLURM_NNODES --nproc-per-node 2 {rendezvous} --no-python {task}
    """
    lines = [line.rsplit(" ", 1) for line in said(shell(ppc, script))]
    assert [each[0] for each in lines] == [f"{rank} {rank // 2} 4" for rank in range(6)]
    assert len({each[1] for each in lines}) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nnodes 4 --rdzv-backend c10d --rdzv-endpoint node0", "4 nodes, but is started 3 times"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0", "2 nodes, but is started 3 times"),
        ("--nnodes 3 --master-addr node0", "two of them have node rank 0"),
    ],
)
def test_a_rendezvous_that_would_hang_is_refused(ppc, flags, cause):
    error = refusal(ppc, f"srun -N3 {TORCHRUN} {flags} --no-python true")
    assert error["code"] == "world-size-mismatch"
    assert cause in error["message"]


# Slurm and the other stand-ins


@pytest.mark.parametrize("starter", ["bash", "sbatch"])
def test_a_batch_script_sees_its_allocation(ppc, starter):
    task = "$SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $(hostname) $CUDA_VISIBLE_DEVICES"
    script = f"""
        #!/bin/bash
        #SBATCH -N 2  # nodes
        #SBATCH --ntasks-per-node=2
        #SBATCH --gres=gpu:h100:2
        #SBATCH --a-flag-of-our-site
        echo "said $1 $SLURM_JOB_NODELIST $SLURM_TASKS_PER_NODE $(nvidia-smi -L | wc -l)"
        #SBATCH -N 9
        srun --container-image x --cpu-bind=none -K {echo(task)}
    """
    write(ppc, "job.sbatch", script)
    assert said(output(ppc, "--", starter, "job.sbatch", "word")) == [
        *(f"{task}/4 {task % 2} node{task // 2} 0,1" for task in range(4)),
        "word node[0-1] 2(x2) 2",
    ]


def test_a_script_without_directives_takes_its_allocation_from_ppc(ppc):
    script = f"echo said $SLURM_NNODES $SLURM_GPUS_ON_NODE; srun {echo('$SLURMD_NODENAME')}"
    text = shell(ppc, script, "--nodes=2", "--devices-per-node=4")
    assert said(text) == ["2 4", "node0", "node1"]


def test_srun_labels_exports_and_returns_a_failure(ppc):
    script = f"""
        export KEPT=1 DROPPED=2
        srun -lN2 -n3 --export=KEPT,NEW=3 {echo("$SLURM_NODEID $KEPT$DROPPED$NEW")}
        srun -n2 sh -c 'exit $((SLURM_PROCID * 5))' || echo "said $?"
    """
    lines = sorted(re.findall(".*said.*", shell(ppc, script)))
    assert lines == ["0: said 0 13", "1: said 0 13", "2: said 1 13", "said 5"]


def test_a_job_that_submits_itself_runs_once(ppc):
    write(ppc, "job.sbatch", "#!/bin/sh\necho said once\nsbatch job.sbatch\nscancel 1\nsqueue\n")
    assert said(output(ppc, "--", "sbatch", "job.sbatch")) == ["once"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("srun --novel 3 true", "--novel"),
        ("srun -N many true", "`many`"),
        ("srun -N1", "no command"),
        ("#SBATCH -N2\nsrun -N3 true", "asks for 3 nodes, but its job has 2"),
        ("sbatch missing.sh", "missing.sh"),
        ("mpirun --novel true", "--novel"),
    ],
)
def test_a_command_line_that_cannot_be_followed_is_refused(ppc, script, cause):
    assert cause in refusal(ppc, script)["message"]


def test_remote_commands_run_on_pretended_nodes(ppc):
    ranks = "$OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_LOCAL_RANK"
    script = f"""
        ssh -o BatchMode=yes me@node3 'echo said ssh $(hostname)'
        pdsh -N -w 'node[1-2]' 'echo said pdsh %n $(hostname)'
        mpirun -np 3 -H node0:2,node1:2 --mca a b -x X=x {echo(f"mpi {ranks} $(hostname) $X")}
    """
    assert said(shell(ppc, script)) == [
        *("mpi 0/3 0 node0 x", "mpi 1/3 1 node0 x", "mpi 2/3 0 node1 x"),
        *("pdsh 0 node1", "pdsh 1 node2", "ssh node3"),
    ]


# The fork server


def run_tasks(ppc, python, library, script, wrapper=""):
    """Four tasks on two nodes, whose script imports `library` first."""
    ppc.write("say.py", SAY)
    write(ppc, "library.py", library)
    ppc.write("task.py", "import os, sys\nfrom say import say\n" + textwrap.dedent(script))
    ppc.write("task.sh", f'{wrapper}\n{python} task.py "$@"\necho "status $SLURM_PROCID $?"')
    return shell(ppc, "srun -N2 -n4 sh task.sh")


COUNT_IMPORTS = "open('imports', 'a').write('x')\n"
REPORT = "say(task=int(os.environ['SLURM_PROCID']), imports=os.path.getsize('imports'), {})\n"


def test_tasks_share_their_imports_but_not_hashes_or_random_numbers(ppc, python):
    script = """
        import time
        BEGAN = time.time()
        try:
            import missing
        except ImportError:
            missing = None
        import random, library
    """
    fields = "hash=hash('a'), random=random.random(), set=os.environ['SET'], path=sys.path[0]"
    library = COUNT_IMPORTS + "import os\nos.environ['SET'] = 'yes'\nprint('imported')"
    text = run_tasks(ppc, python, library, textwrap.dedent(script) + REPORT.format(fields))
    tasks = facts(text)
    assert max(each["imports"] for each in tasks) == 2
    assert tasks[0]["hash"] == tasks[3]["hash"] != tasks[1]["hash"] == tasks[2]["hash"]
    assert len({each["random"] for each in tasks}) == 4
    assert {(each["set"], each["path"]) for each in tasks} == {("yes", str(ppc.folder))}
    assert text.count("imported") == 4


@pytest.mark.parametrize(
    ("value", "wrapper", "expected"),
    [
        ("os.environ['SLURM_PROCID']", "", ["0", "1", "2", "3"]),
        ("dict(os.environ)['SLURM_LOCALID']", "", ["0", "1", "0", "1"]),
        ("os.getenv('OWN')", "export OWN=$SLURM_PROCID", ["0", "1", "2", "3"]),
        ("sys.argv[1]", "set -- $SLURM_PROCID", ["0", "1", "2", "3"]),
        ("socket.gethostname()", "", ["node0", "node0", "node1", "node1"]),
        ("platform.node()", "", ["node0", "node0", "node1", "node1"]),
        ("threading.Timer(0, int).start() or open('library.py')", "", None),
        ("open('library.py')", "", None),
        ("random.seed(1) or random", "", None),
    ],
)
def test_an_import_does_what_it_would_in_a_process_of_its_own(
    ppc, python, value, wrapper, expected
):
    library = f"import os, platform, random, socket, sys, threading\nVALUE = {value}\n"
    script = """
        from library import VALUE
        use = getattr(VALUE, "read", None) or getattr(VALUE, "random", lambda: VALUE)
        say(task=int(os.environ["SLURM_PROCID"]), value=use())
    """
    values = [each["value"] for each in facts(run_tasks(ppc, python, library, script, wrapper))]
    assert values == (expected or [values[0]] * 4)


def test_imports_after_a_change_of_the_environment_wait_for_it(ppc, python):
    script = "os.environ['LATE'] = 'set'\nimport library\nsay(task=0, late=library.LATE)"
    text = run_tasks(ppc, python, "import os\nLATE = os.getenv('LATE')", script)
    assert [each["late"] for each in facts(text)] == ["set"] * 4


def test_a_module_that_fails_runs_once_and_fails_in_the_script(ppc, python):
    library = "import os\nprint('running', os.environ['SLURM_PROCID'])\nraise KeyError('broken')"
    text = run_tasks(ppc, python, library, "import library")
    assert text.count("running") == text.count("KeyError: 'broken'") == 4
    assert text.count('library.py", line 3') == 4


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_the_lines_of_tasks_that_print_at_once_stay_whole(ppc, python, stream):
    script = f"""
        import time
        task = os.environ["SLURM_PROCID"]
        print("said", task, end=" ", file=sys.{stream})
        open("begun", "a").write("x")
        while os.path.getsize("begun") < 4:
            time.sleep(0.01)
        print("and ended", file=sys.{stream})
    """
    assert said(run_tasks(ppc, python, "", script)) == [f"{task} and ended" for task in range(4)]


def test_a_task_ends_as_it_would_have(ppc, python):
    script = """
        import atexit, threading, library
        task = int(os.environ["SLURM_PROCID"])
        library.log = open(f"log{task}", "w")
        library.log.write("flushed ")
        threading.Timer(0.1, library.log.write, ["joined "]).start()
        atexit.register(library.log.write, "handled")
        if task == 1:
            raise SystemExit(7)
        if task == 2:
            os.kill(os.getpid(), 9)
        assert task == 0
    """
    wrapper = "trap 'echo \"said $(cat log$SLURM_PROCID)\"' EXIT"
    text = run_tasks(ppc, python, "", script, wrapper)
    assert sorted(re.findall(r"status (\d \d+)", text)) == ["0 0", "1 7", "2 137", "3 1"]
    assert said(text) == ["", *["flushed joined handled"] * 3]


def test_forked_ranks_have_their_own_generators_and_little_memory(ppc):
    script = """
        import numpy, torch, torch._dynamo
        with open("/proc/self/smaps_rollup") as file:
            kib = next(int(line.split()[1]) for line in file if line.startswith("Private_Dirty"))
        say(task=0, kib=kib, torch=torch.initial_seed(), numpy=numpy.random.rand())
    """
    ppc.write("say.py", SAY)
    ppc.write("task.py", "from say import say" + textwrap.dedent(script))
    tasks = facts(shell(ppc, f"srun -n4 {sys.executable} task.py"))
    assert len({each["torch"] for each in tasks}) == len({each["numpy"] for each in tasks}) == 4
    assert max(each["kib"] for each in tasks) < 50_000
