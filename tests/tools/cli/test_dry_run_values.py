"""What a job sees in a dry run: its devices, its memory, and values that are true or stand in."""

import json
import sys

import pytest
from test_dry_run_jobs import JOBS, assert_healthy, calls, dry_run, source_lines

torch = pytest.importorskip("torch")


def test_a_script_sees_what_it_would_on_gpus(ppc):
    pytest.importorskip("safetensors")
    torch.save({"weight": torch.zeros(1024, 1024)}, ppc.folder / "earlier.pt")
    script = JOBS / "pretence.py"
    report = dry_run(ppc, script, options=("--device", "h100", "-o", "trace"))
    assert_healthy(report, steps=0)
    marked = [n for n, line in enumerate(script.read_text().split("\n"), 1) if "# read" in line]
    assert sorted({each["line"] for each in report["stand_in_reads"]}) == marked
    replayed = [c for c in calls(ppc.folder / "trace", 0) if c["in"] == [["float32", [12345]]]]
    assert len(replayed) == 3
    assert sorted(each.name for each in ppc.folder.iterdir()) == ["earlier.pt", "trace"]


@pytest.mark.parametrize(
    "reaction, line", [("skip", "loss.backward()"), ("mute", "dist.recv(loss, 1)")]
)
def test_a_rank_that_skips_a_call_on_its_own_overflow_is_found(ppc, reaction, line):
    script = JOBS / "overflow.py"
    report = dry_run(ppc, script, reaction, options=("--steps", 1), status=1)
    (error,) = report["diagnostics"]
    assert report["passes"] == 2
    assert line in source_lines(error, script)
    assert any("overflow" in note for note in error["notes"])


@pytest.mark.parametrize("reaction", ["agree", "raise"])
def test_an_overflow_that_all_skip_or_that_ends_the_job_is_no_fault(ppc, reaction):
    report = dry_run(ppc, JOBS / "overflow.py", reaction, options=("--steps", 3, "-o", "trace"))
    assert report["diagnostics"] == []
    assert (report["passes"], report["steps"], report["cut_short"]) == (2, 3, True)
    assert any("overflow, as seen by the test" in line for line in report["proved"])
    assert report["peak"]["parts"].get("activations", 0) < 1 << 20  # DDP's buckets are none.
    gradients = [c for c in calls(ppc.folder / "trace", 0) if c["in"] == [["float32", [1049600]]]]
    assert sum(each["op"] == "all_reduce" for each in gradients) == 3


def test_ranks_that_forget_their_device(ppc):
    text = """import torch, torch.distributed as dist
dist.init_process_group("nccl")
dist.all_reduce(torch.ones(50 << 28, device="cuda"))
"""
    report = dry_run(ppc, ppc.write("job.py", text), options=("--device", "h100"), status=1)
    crash, memory = (each["message"] for each in report["diagnostics"])
    assert "Duplicate GPU detected: ranks 0 and 1 are both on device 0 of node 0" in crash
    assert memory.startswith("ranks 0 and 1 together put 100.00 GiB on device 0 of node 0")


def alone(ppc, text, *options, status):
    script = ppc.write("job.py", "import torch\n" + text)
    words = ("dry-run", "--format", "json", *options, "--", sys.executable, script)
    return json.loads(ppc.run(*words, status=status).stdout)


def test_the_line_that_goes_over_the_memory(ppc):
    text = """model = torch.nn.Linear(1 << 16, 1 << 17, bias=False, device="cuda")
loss = model(torch.ones(8, 1 << 16, device="cuda")).sum()
loss.backward()
"""
    report = alone(ppc, text, "--device", "a100-40gb", status=1)
    (error,) = report["diagnostics"]
    assert (error["code"], error["locations"][0]["line"]) == ("out-of-memory", 4)
    assert report["peak_bytes"] == pytest.approx(64 << 30, rel=0.001)
    assert report["peak"]["parts"]["parameters"] == 32 << 30


def test_an_operator_that_can_be_neither_skipped_nor_run(ppc):
    text = """library = torch.library.Library("mine", "DEF")
library.define("fused(Tensor x) -> Tensor")
try:
    torch.ops.mine.fused(torch.ones(4096, 4096, device="cuda"))
except Exception:
    pass
"""
    (error,) = alone(ppc, text, status=3)["diagnostics"]
    assert (error["code"], error["locations"][0]["line"]) == ("undecided", 5)
    assert "`mine::fused`" in error["message"]
    assert "register_fake" in error["help"]


def test_a_missing_file_is_the_jobs_own_fault(ppc):
    (error,) = alone(ppc, 'open("nvidia/offline_data.json")', status=1)["diagnostics"]
    assert error["code"] == "run-failed"


def test_what_was_not_checked_is_said(ppc):
    text = """@torch.library.custom_op("mine::fused", mutates_args=())
def fused(x: torch.Tensor) -> torch.Tensor:
    import missing_kernels
fused.register_fake(torch.empty_like)
model = torch.nn.Linear(4096, 4096, device="cuda")
optimizer = torch.optim.Adam(model.parameters())
while True:
    model(fused(torch.ones(8, 4096, device="cuda"))).sum().backward()
    optimizer.step()
"""
    report = alone(ppc, text, "--device", "h100", "--steps", 1, status=0)
    assumed = "\n".join(report["assumed"])
    assert "`mine::fused` makes no further call where it raised ModuleNotFoundError" in assumed
    assert "give --steps 2" in assumed and not any("fit" in line for line in report["proved"])


def test_ranks_that_disagree_on_their_port(ppc):
    text = """import os, torch.distributed as dist
os.environ["MASTER_PORT"] = str(29500 + int(os.environ["RANK"]))
dist.init_process_group("nccl")
"""
    (error,) = dry_run(ppc, ppc.write("job.py", text), status=1)["diagnostics"]
    assert (error["code"], error["locations"][0]["line"]) == ("collective-mismatch", 3)
    assert "port 29500" in error["message"] and "port 29501" in error["message"]


def test_a_script_counts_and_deletes_keys_behind_a_prefix(ppc):
    text = """import torch.distributed as dist
dist.init_process_group("nccl")
store = dist.PrefixStore(str(dist.get_rank()), dist.distributed_c10d._get_default_store())
store.set("key", "value")
assert store.num_keys() > 0
assert store.delete_key("key") and not store.check(["key"]) and not store.delete_key("key")
dist.barrier()
"""
    assert dry_run(ppc, ppc.write("job.py", text), status=0)["diagnostics"] == []
