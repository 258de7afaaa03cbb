"""Gives `ppc dry-run` whole jobs that were written for GPUs: faulty, healthy and measured."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
from conftest import ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

SAMPLES = ROOT / "samples" / "dry-run"
JOBS = Path(__file__).resolve().parent / "dry_jobs"


def dry_run(ppc, *job, nodes=1, devices=2, options=(), status=0):
    torchrun = (sys.executable, "-m", "torch.distributed.run")
    command = (*torchrun, "--nnodes", nodes, "--nproc-per-node", devices, *job)
    words = ("dry-run", "--format", "json", "--timeout", 240, *options, "--", *command)
    report = json.loads(ppc.run(*words, status=status, timeout=300).stdout)
    assert (report["ok"], report["ranks"], report["nodes"]) == (status == 0, nodes * devices, nodes)
    return report


def assert_healthy(report, steps):
    assert report["diagnostics"] == []
    assert (report["steps"], report["cut_short"]) == (steps, False)


def only_error(ppc, script, **cluster):
    (error,) = dry_run(ppc, script, status=1, **cluster)["diagnostics"]
    return error


def source_lines(error, script):
    lines = script.read_text().splitlines()
    places = [each for each in error["locations"] if Path(each["file"]).name == script.name]
    return [lines[each["line"] - 1].strip() for each in places]


def test_stages_that_disagree_on_the_gradients_of_a_tuple(ppc):
    script = SAMPLES / "tuple_gradient.py"
    error = only_error(ppc, script)
    assert error["code"] == "deadlock"
    assert source_lines(error, script) == ["dist.recv(gradient, src=1)", "dist.recv(buffer, src=0)"]
    assert error["witness"]["step"] == 1


def test_a_mask_that_is_sent_as_fp16(ppc):
    script = SAMPLES / "mask_dtype.py"
    error = only_error(ppc, script)
    assert error["code"] == "dtype-mismatch"
    assert error["message"] == "rank 0 sends f16[1024, 1024], but rank 1 receives f32[1024, 1024]"
    lines = ["dist.send(mask.half(), dst=1)", "dist.recv(mask, src=0)"]
    assert source_lines(error, script) == lines
    assert error["witness"]["step"] == 1


def test_a_broadcast_that_fails_on_two_nodes(ppc):
    script = SAMPLES / "eval_broadcast.py"
    error = only_error(ppc, script, nodes=2)
    assert error["code"] == "collective-mismatch"
    assert "rank 0 has i64[257] where rank 2 has i64[256]" in error["message"]
    assert source_lines(error, script) == ["dist.broadcast(slot, src=0)"] * 2
    assert error["witness"]["step"] == 4


def test_that_broadcast_works_on_one_node(ppc):
    assert_healthy(dry_run(ppc, SAMPLES / "eval_broadcast.py"), steps=3)


@pytest.mark.parametrize(
    "name, nodes", [("tuple_gradient", 1), ("mask_dtype", 1), ("eval_broadcast", 2)]
)
def test_each_fix_passes(ppc, name, nodes):
    assert_healthy(dry_run(ppc, SAMPLES / f"{name}.py", "--fixed", nodes=nodes), steps=3)


def test_ddp_raises_no_alarm(ppc):
    report = dry_run(ppc, JOBS / "ddp.py", options=("--device", "h100"))
    assert_healthy(report, steps=4)
    assert report["stand_in_reads"]


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_sharded_and_pipelined_jobs_raise_no_alarm(ppc):
    jobs = ("fsdp2", "sequence_parallel", "pipelining", "experts")
    report = dry_run(ppc, JOBS / "in_turn.py", *jobs, devices=4, options=("-o", "trace"))
    assert_healthy(report, steps=3)  # The most that one optimizer takes.
    exchanges = [
        [shape[0] for _, shape in call["in"]]
        for call in calls(ppc.folder / "trace", 0)
        if call["op"] == "all_to_all_single"
    ]
    assert any(len(set(rows)) > 1 for rows in exchanges), "the router's choices are all even"


def calls(trace, rank):
    (log,) = trace.glob(f"rank-{rank}-of-*.jsonl")
    events = [json.loads(line) for line in log.read_text().splitlines()]
    groups = {each["id"]: each["ranks"] for each in events if each["event"] == "group"}
    return [
        {key: each.get(key) for key in ("op", "peer", "root", "in", "out")}
        | {"ranks": groups[each["group"]]}
        for each in events
        if each["event"] == "post"
    ]


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "pipeline"])
def test_calls_and_peak_are_those_of_a_real_run(ppc, monkeypatch, kind):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job = (JOBS / "dense.py", "--kind", kind)
    real = (*ppc.torchrun, *job, "--device", "cpu", "--peaks", "peaks")
    ppc.run("record", "-o", "real", "--timeout", 240, "--", *real, timeout=300)
    report = dry_run(ppc, *job, "--device", "cuda", options=("-o", "dry"))
    assert_healthy(report, steps=3)

    for rank in range(2):
        expected = calls(ppc.folder / "real", rank)
        assert len(expected) > 10
        assert calls(ppc.folder / "dry", rank) == expected
    peaks = [int((ppc.folder / "peaks" / str(rank)).read_text()) for rank in range(2)]
    assert report["rank_peak_bytes"] == pytest.approx(peaks, rel=0.05)
    assert report["peak_bytes"] == pytest.approx(max(peaks), rel=0.05)
