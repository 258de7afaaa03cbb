"""Programs that run as two ranks: plain PyTorch, `ppc record`, `ppc run` and the benchmark."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from launching import launcher

ROOT = Path(__file__).parents[2]
PPC = Path(os.environ["PPC_BIN"]) / "ppc"
JOB = [sys.executable, Path(__file__).with_name("recorded_job.py")]
GPUS = torch.cuda.device_count()
TRANSPORT = "NCCL" if GPUS else "Gloo"
DEADLINE_SECONDS = 360


def ppc(*words):
    return subprocess.run([PPC, *words], capture_output=True, text=True, timeout=DEADLINE_SECONDS)


@contextlib.contextmanager
def started(command_of, **options):
    with launcher(2) as environments:
        ranks = [
            subprocess.Popen(command_of(rank), env=os.environ | environment, **options)
            for rank, environment in enumerate(environments)
        ]
        try:
            yield ranks
        finally:
            for each in ranks:
                each.terminate()
            for each in ranks:
                each.wait(DEADLINE_SECONDS)


def wait_until(is_done, ranks):
    """A rank that fails ends the wait, since the other would wait for it."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not any(each.poll() for each in ranks) and not is_done():
        assert time.monotonic() < deadline, "a rank hangs"
        time.sleep(0.1)
    assert not any(each.poll() for each in ranks), "a rank failed"


def output_of(command_of):
    with tempfile.TemporaryFile("a+") as file:
        try:
            with started(command_of, stdout=file) as ranks:
                wait_until(lambda: all(each.poll() == 0 for each in ranks), ranks)
        finally:
            file.seek(0)
            print(output := file.read())
    return output


def test_plain_pytorch_runs(figure):
    """If this fails, the fault is in the machine, or in how its ranks share a GPU."""
    output_of(lambda rank: [*JOB, "swap"])
    if GPUS:
        version = ".".join(map(str, torch.cuda.nccl.version()))
        figure(f"NCCL {version} on {GPUS} x {torch.cuda.get_device_name()}")
    figure(f"2 ranks swapped 64 MiB over {TRANSPORT}, without ppc")


def test_a_plan_is_rehearsed(tmp_path, figure):
    plan = tmp_path / "plan.pb"
    assert ppc("compile", ROOT / "samples" / "gpt" / "gpt.txtpb", "-o", plan).returncode == 0
    assert f"on 2 ranks over {TRANSPORT}" in output_of(lambda rank: [PPC, "run", plan])
    figure(f"every message arrived as sent, over {TRANSPORT}")

    done = ppc("run", plan, "--nproc", "2")
    if GPUS == 1:
        assert "2 ranks run on this node, but they see 1 GPU" in done.stdout + done.stderr
    assert (done.returncode == 0) == (GPUS != 1), done.stdout + done.stderr


def recorder(folder, *words):
    return lambda rank: [PPC, "record", "-o", folder / str(rank), "--", *JOB, *words]


def errors(folder):
    report = json.loads(ppc("verify", folder, "--format", "json").stdout)
    return [each for each in report["diagnostics"] if each["severity"] == "error"]


def test_a_recorded_job_is_verified(tmp_path, figure):
    output_of(recorder(tmp_path, "swap"))
    lines = [line for log in tmp_path.glob("*/*.jsonl") for line in log.read_text().splitlines()]
    events = list(map(json.loads, lines))
    assert {each["backend"] for each in events if each["event"] == "group"} == {TRANSPORT.lower()}
    assert errors(tmp_path) == []
    figure(f"{{}} {TRANSPORT} calls verified", sum(each["event"] == "post" for each in events))


def test_a_recorded_hang_is_explained(tmp_path, figure):
    """It is stopped once it hangs, since no timeout could know how long CUDA takes to start."""
    with started(recorder(tmp_path / "trace", "hang", tmp_path)) as ranks:
        wait_until(lambda: len(list(tmp_path.glob("sends-*"))) == 2, ranks)
        time.sleep(5)
        assert [each.poll() for each in ranks] == [None, None]
    found = errors(tmp_path / "trace")
    assert [each["code"] for each in found] == ["deadlock"], found
    figure("a real hang is reported as a deadlock")


def test_the_benchmark(figure):
    script = ROOT / "tools" / "benchmarks" / "python" / "transformer_benchmark.py"
    command = [sys.executable, script, "--quick", "--device", "cuda" if GPUS else "cpu"]
    [result] = (
        line for line in output_of(lambda rank: command).splitlines() if "ppc's, by" in line
    )
    figure(result)
