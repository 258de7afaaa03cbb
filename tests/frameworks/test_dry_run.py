"""Gives `ppc dry-run` jobs that were written for GPUs, on the frameworks that people train with."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).resolve().parent / "dry_jobs"
SAMPLES = Path(__file__).resolve().parents[2] / "samples" / "dry-run"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


@pytest.fixture(autouse=True)
def a_users_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))


def dry_run(ppc, *command, status=0):
    words = ("dry-run", "--format", "json", "--device", "h100", "--timeout", 500, "--", *command)
    report = json.loads(ppc.run(*words, status=status, timeout=600).stdout)
    assert report["ok"] == (status == 0)
    return report


def assert_healthy(report, ranks, steps):
    assert report["diagnostics"] == []
    assert (report["ranks"], report["steps"], report["cut_short"]) == (ranks, steps, False)
    assert report["peak_bytes"] > 0


def source_lines(error, script):
    lines = script.read_text().splitlines()
    places = [each for each in error["locations"] if Path(each["file"]).name == script.name]
    return [lines[each["line"] - 1].strip() for each in places]


def test_a_short_last_batch(ppc):
    script = SAMPLES / "short_last_batch.py"
    command = ("deepspeed", "--num_gpus", 2, script)
    (error,) = dry_run(ppc, *command, status=1)["diagnostics"]
    assert error["code"] == "shape-mismatch"
    assert error["message"] == "rank 0 sends f32[80, 4096], but rank 1 receives f32[128, 4096]"
    assert source_lines(error, script) == ["engine.train_batch()"] * 2
    assert error["witness"]["step"] == 196
    assert_healthy(dry_run(ppc, *command, "--fixed"), ranks=2, steps=200)


def test_batch_sizes_for_another_world(ppc):
    script = SAMPLES / "batch_for_another_world.py"
    command = ("deepspeed", "--num_gpus", 4, script)
    (error,) = dry_run(ppc, *command, status=1)["diagnostics"]
    assert error["code"] == "run-failed"
    assert "192 != 8 * 2 * 4" in error["message"]
    assert "deepspeed.initialize(" in source_lines(error, script)[0]
    assert_healthy(dry_run(ppc, *command, "--fixed"), ranks=4, steps=3)


def test_the_hugging_face_trainer(ppc):
    launcher = ("accelerate", "launch", "--multi_gpu", "--num_processes", 2)
    assert_healthy(dry_run(ppc, *launcher, JOBS / "trainer.py"), ranks=2, steps=4)


def test_a_deepspeed_pipeline(ppc):
    report = dry_run(ppc, "deepspeed", "--num_gpus", 4, JOBS / "deepspeed_fp16_pipeline.py")
    assert_healthy(report, ranks=4, steps=3)


def test_zero_3(ppc):
    report = dry_run(ppc, "deepspeed", "--num_gpus", 2, JOBS / "deepspeed_zero3.py")
    assert_healthy(report, ranks=2, steps=3)


def test_megatron_core(ppc):
    report = dry_run(ppc, *TORCHRUN, "--nproc-per-node", 8, JOBS / "megatron_experts.py")
    assert_healthy(report, ranks=8, steps=2)


def test_torchtitan(ppc):
    assets = [sys.executable, JOBS / "torchtitan_assets.py"]
    subprocess.run(assets, cwd=ppc.folder, check=True, timeout=60)
    job = ("-m", "torchtitan.train", "--model.name", "llama3", "--model.flavor", "debugmodel")
    job += ("--model.hf_assets_path", "tests/assets/tokenizer", "--training.steps", 10)
    assert_healthy(dry_run(ppc, *TORCHRUN, "--nproc-per-node", 2, *job), ranks=2, steps=10)
