"""`ppc run` and `ppc record` on NCCL."""

import json
import os
import subprocess
import sys
from pathlib import Path

from ranks import run

PPC = Path(os.environ["PPC_BIN"]) / "ppc"
JOB = Path(__file__).with_name("recorded_job.py")
MODEL = Path(__file__).parents[2] / "samples" / "gpt" / "gpt.txtpb"


def ppc(*words):
    return subprocess.run([PPC, *map(str, words)], capture_output=True, text=True, timeout=200)


def rehearse(rank, plan):
    return ppc("run", plan)


def test_a_plan_is_rehearsed(tmp_path):
    assert ppc("compile", MODEL, "-o", tmp_path / "plan.pb").returncode == 0
    for done in run(2, rehearse, tmp_path / "plan.pb"):
        assert done.returncode == 0, done.stdout + done.stderr


def record(rank, folder, mode, seconds):
    return ppc(
        "record", "-o", folder / str(rank), "--timeout", seconds, "--", sys.executable, JOB, mode
    )


def codes(folder):
    report = json.loads(ppc("verify", folder, "--format", "json").stdout)
    return [each["code"] for each in report["diagnostics"] if each["severity"] == "error"]


def test_a_healthy_job_is_verified(tmp_path):
    for done in run(2, record, tmp_path, "swap", 180):
        assert done.returncode == 0, done.stdout + done.stderr
    assert codes(tmp_path) == []


def test_a_job_that_hangs_is_explained(tmp_path):
    assert [done.returncode for done in run(2, record, tmp_path, "hang", 40)] == [1, 1]
    assert codes(tmp_path) == ["deadlock"]
