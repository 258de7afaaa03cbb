"""`ppc.parallelize` with "auto", beside one process."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import ppc
import pytest
import torch
from ranks import assert_same_gradients, run
from spread import jobs
from torch import nn

NAMES = "pipeline", "tensor", "expert", "data", "zero", "micro", "accumulation", "recompute"
AUTO = dict.fromkeys((*NAMES, "schedule"), "auto")
COMMAND = Path(ppc.__file__).parents[2] / "bin" / "ppc"


def train_llama(rank):
    def start(**options):
        reference = copy.deepcopy(model := jobs.llama())
        pipe = ppc.parallelize(model, jobs.batch(2, 32), global_batch=8, **AUTO | options)
        return pipe, reference

    def train(pipe, reference, batches):
        optimizers = [torch.optim.AdamW(x.parameters(), **jobs.ADAM) for x in (pipe, reference)]
        for own, whole in zip(batches, wholes, strict=True):
            loss, expected = pipe.train_step(own), reference(**whole).loss
            expected.backward()
            torch.testing.assert_close(loss, expected.detach(), rtol=0, atol=1e-4)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        jobs.assert_same_weights(pipe, reference)

    data = jobs.batch(19, 32)
    wholes = [{name: x[at : at + 8] for name, x in data.items()} for at in (0, 8, 16)]
    free, reference = start()
    train(free, reference, wholes)
    # One length and no cut are quicker to prove.
    tight, reference = start(memory_bytes=600_000, dynamic={}, tensor=1)
    train(tight, reference, tight.loader([{n: x[i] for n, x in data.items()} for i in range(19)]))
    assert "the peak of" in " ".join(tight.plan.proved)
    return [(dict(each.plan.choice.settings), each.plan.digest) for each in (free, tight)]


def test_a_transformer_trains_as_in_one_process_and_a_limit_changes_the_choice():
    first, second = run(2, train_llama)
    assert first == second
    assert first[0][0] != first[1][0]


def replicated(loss_fn):
    """With slow links and little state, two replicas beat two stages."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
    reference, (x, y) = copy.deepcopy(model), torch.randn(2, 8, 512, 4)
    options = {"pipeline": "auto", "micro": "auto", "global_batch": 8, "bytes_per_second": 1e5}
    return ppc.parallelize(model, (x, y), loss_fn=loss_fn, **options), reference, x, y


def summed(output, y):
    return (output - y).square().sum()


def pass_batches(rank):
    pipe, reference, x, y = replicated(summed)
    assert pipe.plan.data == 2

    def check(own, whole):
        pipe.zero_grad()
        reference.zero_grad()
        expected = summed(reference(x[whole]), y[whole])
        expected.backward()
        torch.testing.assert_close(pipe.train_step(x[own], y[own]), expected.detach())
        assert_same_gradients(pipe, reference, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(pipe.evaluate([(x[own], y[own])] * 2), 2 * expected.detach())
        loss, outputs = pipe.eval_step(x[own], y[own], return_outputs=True)
        torch.testing.assert_close((loss, outputs), (expected, reference(x[own])))

    check(slice(8), slice(8))
    check(slice(3), slice(3))  # A sum would show it if both replicas counted this.
    check(slice(rank, 8, 2), slice(8))  # as a DistributedSampler gives it
    with pytest.raises(ppc.Error, match="each of the 2 replicas that ppc chose"):
        pipe.train_step(x + rank, y)


def test_a_whole_batch_counts_once_and_shares_add_up():
    run(2, pass_batches)


def contrast(rank):
    def loss_fn(output, y):
        scores = output.flatten(1) @ y.flatten(1).T
        return -scores.log_softmax(1).diagonal().mean()

    pipe, reference, x, y = replicated(loss_fn)
    loss_fn(reference(x), y).backward()
    pipe.train_step(x, y)
    assert_same_gradients(pipe, reference, rtol=1e-3, atol=1e-3)
    return pipe.plan.data, pipe.plan.micro


def test_a_loss_that_mixes_rows_gets_them_all():
    assert run(2, contrast) == [(1, 8)] * 2


SCRIPT = """
import ppc
import torch
from torch import nn

with torch.device("meta"):
    model = nn.Sequential(*(
        nn.Sequential(nn.Linear(1024, 16384), nn.GELU(), nn.Linear(16384, 1024)) for _ in range(6)
    )).bfloat16()
x = torch.randn(16, 2048, 1024, dtype=torch.bfloat16)
pipe = ppc.parallelize(
    model, example=(x[:2], x[:2]), loss_fn=nn.functional.mse_loss, global_batch=16,
    pipeline="auto", zero="auto", micro="auto", recompute="auto",
)
longer = torch.randn(2, 2050, 1024, dtype=torch.bfloat16)
print(f"planned {max(pipe.plan.simulate().peak_bytes)} {pipe.plan.estimated}")
assert not any("peak" in line for line in pipe.plan.proved)
optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
while True:
    pipe.train_step(x, x)
    optimizer.step()
    optimizer.zero_grad()
    pipe.eval_step(longer, longer)
"""


def test_on_a_gpu_it_fits_the_device_and_claims_no_proof_for_open_lengths(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (script := tmp_path / "train.py").write_text(SCRIPT)
    options = "--format", "json", "--memory-gib", "8", "--steps", "2", "--timeout", "400"
    launch = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", script
    result = subprocess.run(
        [COMMAND, "dry-run", *options, "--", *launch], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr[-5000:]
    (line,) = re.findall("ppc: chose.*", result.stderr)
    assert re.search(r"on h100; an estimated peak of .* of 4.72 GiB at s = 2048", line)
    assert "that is for s = 2048" in result.stderr
    report, planned = json.loads(result.stdout), int(re.search(r"planned (\d+)", result.stderr)[1])
    assert (report["diagnostics"], report["steps"]) == ([], 2)
    assert report["peak_bytes"] <= planned <= (8 - 3) / 1.06 * 2**30
