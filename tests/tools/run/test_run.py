"""`ppc run` and the sample trainer, as a user starts them."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

BIN = Path(os.environ["PPC_BIN"])
SAMPLES = Path(__file__).resolve().parents[3] / "samples"
LAUNCHER_PREFIXES = ("RANK", "WORLD_SIZE", "MASTER_", "SLURM_", "OMPI_", "TORCHELASTIC_")
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_PREFIXES)} | {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
HIDDEN = """
  {0} {{ name: "h" dtype: BF16 shape: ["b", "s / cp", "8"] requires_grad: true }}
  {0} {{ name: "mask" dtype: BOOL shape: ["b", "s"] }}
  {0} {{ name: "spare" dtype: I32 shape: ["t"] }}"""
MODEL = f"""
symbols {{ name: "s" min: 1 max: 4096 varies: BY_MICROBATCH }}
symbols {{ name: "t" min: 0 max: 1 }}
symbols {{ name: "n" min: 0 max: 9 varies: BY_RANK }}
assume: ["s % 777 == 4", "n <= n[0]"]
data {{ name: "x" dtype: I64 shape: ["b", "s"] }}
layers {{ name: "in" reads: "x" {HIDDEN.format("outputs")} }}
layers {{ name: "block" repeat: 3 {HIDDEN.format("inputs")} {HIDDEN.format("outputs")} }}
layers {{ name: "out" {HIDDEN.format("inputs")} outputs {{ dtype: F32 requires_grad: true }} }}
ties {{ layers: ["in", "out"] parameter {{ dtype: F32 shape: ["5", "8"] }} }}
batch {{ micro: 3 accumulation: 4 }}
eval_set {{ samples: 50 }}
collectives {{ name: "sum" tensor {{ dtype: F16 shape: "n[1]" }} }}
collectives {{ name: "part" kind: REDUCE_SCATTER tensor {{ dtype: I64 shape: ["3", "3"] }} }}
collectives {{ name: "all" kind: ALL_GATHER group: DATA phase: EVAL tensor {{ dtype: BOOL }} }}
collectives {{ name: "news" kind: BROADCAST root: "1" tensor {{ dtype: U8 shape: "7" }} }}
"""


def run(*command, **variables):
    return subprocess.run(
        list(map(str, command)),
        env=ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )


def ppc(*arguments, **variables):
    return run(BIN / "ppc", *arguments, **variables)


def compile_model(folder, text):
    (folder / "model.txtpb").write_text(text)
    result = ppc("compile", folder / "model.txtpb", "-o", folder / "plan.pb")
    assert result.returncode == 0, result.stderr
    return folder / "plan.pb"


def cluster(ranks, axes="", schedule="ONE_F_ONE_B"):
    return f"""cluster {{ nodes: 1 devices_per_node: {ranks} pipeline: 2 {axes} }}
               schedule {{ kind: {schedule} }}"""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return compile_model(tmp_path_factory.mktemp("plan"), MODEL + cluster(2))


@pytest.fixture(scope="module")
def gpt_plan(tmp_path_factory):
    return compile_model(tmp_path_factory.mktemp("gpt"), (SAMPLES / "gpt/gpt.txtpb").read_text())


@pytest.fixture
def start():
    """Starts processes that do not outlive the test."""
    started = []

    def start_one(*command, **variables):
        started.append(
            subprocess.Popen(
                list(map(str, command)),
                env=ENVIRONMENT | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield start_one
    for process in started:
        process.kill()
        process.communicate()


def loopback_store():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}


@pytest.mark.parametrize(
    ("ranks", "axes", "schedule"),
    [(4, "", "ZB_V"), (4, "context: 2", "GPIPE"), (4, "tensor: 2", "INTERLEAVED")],
)
def test_rehearses_on_local_ranks(tmp_path, ranks, axes, schedule):
    plan = compile_model(tmp_path, MODEL + cluster(ranks, axes, schedule))
    result = ppc("run", plan, "--nproc", ranks, "--steps", 2, "--format", "json")
    report = json.loads(result.stdout)
    assert result.returncode == 0, report
    assert (report["ok"], report["steps"], report["world_size"]) == (True, 2, ranks)
    assert report["eval_steps"] == (3 if axes == "" else 2)


def inside_blocks(group):
    hidden = 'tensor { dtype: BF16 shape: ["8", "b"] }'
    first = {"TENSOR": "rank - tp_rank", "EXPERT": "rank - ep_rank"}[group]
    calls = [
        f"kind: ALL_GATHER {hidden}",
        'kind: ALL_TO_ALL tensor { dtype: F32 shape: ["b * s", "2"] }',
        f'kind: BROADCAST root: "{first}" when: "t" tensor {{ dtype: I64 }}',
        f"kind: REDUCE_SCATTER pass: BACKWARD_INPUT {hidden}",
        f"pass: BACKWARD_WEIGHT {hidden}",
        "kind: BARRIER pass: BACKWARD_WEIGHT",
    ]
    listed = " ".join(f"collectives {{ group: {group} {each} }}" for each in calls)
    return MODEL.replace("repeat: 3", f"repeat: 3 recompute: true {listed}")


@pytest.mark.parametrize(("group", "schedule"), [("TENSOR", "ONE_F_ONE_B"), ("EXPERT", "ZB_V")])
def test_rehearses_the_collectives_inside_layers(tmp_path, group, schedule):
    def count_waits(model):
        plan = compile_model(tmp_path, model + cluster(4, f"{group.lower()}: 2", schedule))
        result = ppc("run", plan, "--nproc", 4, "--steps", 2, "--trace", tmp_path / "trace.json")
        assert result.returncode == 0, result.stderr
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        return sum(event["name"] == "waiting" for event in events)

    # A block waits at least 3 times in each of its forward, its replay and its backward.
    steps, microbatches, blocks, peers = 2, 4, 3, 2
    least = 9 * steps * microbatches * blocks * peers
    assert count_waits(inside_blocks(group)) - count_waits(MODEL) >= least


@pytest.mark.parametrize(
    ("rank", "world"),
    [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")],
)
def test_runs_under_a_launchers_variables(plan, start, rank, world):
    store = loopback_store()
    ranks = [start(BIN / "ppc", "run", plan, **store, **{rank: r, world: "2"}) for r in "01"]
    outputs = [process.communicate(timeout=120) for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0], outputs
    assert "rehearsed 3 training steps and 3 evaluation steps on 2 ranks" in outputs[0][0]
    assert outputs[0][1] == outputs[1][0] == outputs[1][1] == ""


def test_runs_twice_on_a_store_that_the_launcher_hosts(plan, start):
    """As torchrun's agent does, but on the loopback interface alone."""
    agent = start(
        sys.executable,
        "-c",
        "import socket, time, torch.distributed as d\n"
        "listener = socket.create_server(('127.0.0.1', 0))\n"
        "port = listener.getsockname()[1]\n"
        "fd = listener.detach()\n"
        "store = d.TCPStore('127.0.0.1', port, is_master=True, master_listen_fd=fd)\n"
        "print(port, flush=True)\n"
        "time.sleep(200)",
    )
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": agent.stdout.readline().strip(),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
    }
    for _ in range(2):
        ranks = [start(BIN / "ppc", "run", plan, **variables, RANK=rank) for rank in "01"]
        outputs = [process.communicate(timeout=120) for process in ranks]
        assert [process.returncode for process in ranks] == [0, 0], outputs


def test_a_wrong_rank_count_is_a_fault(plan):
    for result in [
        ppc("run", plan, "--nproc", 3, "--format", "json"),
        ppc("run", plan, "--format", "json", RANK="0", WORLD_SIZE="1"),
    ]:
        assert result.returncode == 1
        assert json.loads(result.stdout)["diagnostics"][0]["code"] == "world-size-mismatch"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--nproc"),
        (["--nproc", 0], "--nproc"),
        (["--nproc", 2, "--timeout", "nan"], "--timeout"),
        (["--nproc", 2, "--device", "tpu"], "`tpu` is not a device"),
        (["--nproc", 2, "--device", "cuda"], "sees 0 GPUs"),
        (["--nproc", 2, "--trace", "no/such/folder.json"], "no/such/folder.json"),
    ],
)
def test_bad_usage_is_named(plan, arguments, message):
    result = ppc("run", plan, *arguments, "--format", "json")
    assert result.returncode == 2
    [fault] = json.loads(result.stdout)["diagnostics"]
    assert message in fault["message"] + fault["help"]


def test_a_model_is_no_plan():
    result = ppc("run", SAMPLES / "gpt/gpt.txtpb", "--nproc", 2)
    assert result.returncode == 2
    assert "ppc compile" in result.stderr


def test_a_port_in_use_is_named(plan):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        result = ppc("run", plan, RANK="0", WORLD_SIZE="2", **store)
    assert result.returncode == 1
    assert "rank 0 cannot serve the store" in result.stderr


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_local_rank_is_named(plan, start, victim):
    parent = start(BIN / "ppc", "run", plan, "--nproc", 2, "--steps", 10**6, "--format", "json")
    deadline = time.monotonic() + 60
    ranks = []
    # A rank has its watchdog's and its transport's threads once it is running.
    while len(ranks) < 2 or len(os.listdir(f"/proc/{ranks[1]}/task")) < 6:
        assert time.monotonic() < deadline and parent.poll() is None
        time.sleep(0.05)
        ranks = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
    os.kill(int(ranks[victim]), signal.SIGKILL)
    report = json.loads(parent.communicate(timeout=60)[0])
    assert parent.returncode == 1
    assert report["diagnostics"][0]["witness"] == {"rank": victim}


def test_the_trace_holds_every_operation_of_every_rank(plan, tmp_path):
    result = ppc("run", plan, "--nproc", 2, "--steps", 2, "--trace", tmp_path / "trace.json")
    assert result.returncode == 0, result.stderr
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len([event for event in events if event["name"] == "process_name"]) == 2
    backwards = [event for event in slices if event["cat"] == "BACKWARD"]
    assert sorted(event["name"] for event in backwards) == sorted(
        f"{stage}B{microbatch}" for stage in (0, 1) for microbatch in range(4) for _ in range(2)
    )
    # The ranks share a clock: stage 0's first backward ends after stage 1's.
    ends = {event["name"]: event["ts"] + event["dur"] for event in reversed(backwards)}
    assert ends["1B0"] < ends["0B0"]


def test_a_trace_that_cannot_be_written_is_refused_before_the_steps(plan, tmp_path):
    trace = tmp_path / "missing" / "trace.json"
    result = ppc("run", plan, "--nproc", 2, "--steps", 10_000_000, "--trace", trace)
    assert result.returncode == 2
    assert f"cannot write `{trace}`: No such file" in result.stderr


def demo_check(*prefix):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for torchrun
    result = run(*prefix, SAMPLES / "demo.sh", "check", BIN, PATH=path)
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r"^error\[(.*?)\]", result.stdout, re.MULTILINE), result.stdout


def test_the_demo_first_catches_the_fault_of_an_unmodified_script():
    codes, _ = demo_check()
    assert codes == ["dtype-mismatch", "shape-mismatch"]


def test_the_demo_goes_on_where_a_dry_run_cannot_work():
    # The limit holds only inside this new user namespace.
    limit = 'echo 0 > /proc/sys/user/max_net_namespaces; exec "$@"'
    codes, output = demo_check("unshare", "--map-root-user", "sh", "-ec", limit, "sh")
    assert codes == ["bad-input", "shape-mismatch"]
    assert "cannot be isolated" in output and "the demo goes on" in output


def test_the_demo_trains(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 100)
    result = run(SAMPLES / "demo.sh", "train", BIN, text, PPC_DEMO_STEPS="25")
    assert result.returncode == 0, result.stderr
    first, last, held_out = map(float, re.findall(r"loss (\d+\.\d+)", result.stdout))
    assert first > 5 and last < first / 2 and held_out < first / 2


@pytest.mark.parametrize(("content", "message"), [(None, "text.txt"), ("short", "too short")])
def test_the_trainer_refuses_unusable_text(gpt_plan, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text.txt").write_text(content)
    result = run(BIN / "ppc-gpt", gpt_plan, tmp_path / "text.txt", "--nproc", 2)
    assert result.returncode == 2
    assert message in result.stderr
