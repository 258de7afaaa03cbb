"""`ppc.parallelize` with "auto", beside one process."""

import copy
import itertools
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import ppc
import pytest
import torch
import torch.distributed as dist
from ppc._whole.agreeing import from_first_rank
from ranks import assert_same_gradients, run
from spread import jobs
from torch import nn
from torch.utils.data import TensorDataset

NAMES = "pipeline", "tensor", "expert", "data", "zero", "micro", "accumulation", "recompute"
AUTO = dict.fromkeys((*NAMES, "schedule"), "auto")
COMMAND = Path(ppc.__file__).parents[2] / "bin" / "ppc"


def train_llama():
    reference = copy.deepcopy(model := jobs.llama())
    pipe = ppc.parallelize(model, jobs.batch(2, 32), global_batch=8, **AUTO)
    optimizers = [torch.optim.AdamW(x.parameters(), **jobs.ADAM) for x in (pipe, reference)]
    data = jobs.batch(19, 32)
    wholes = [{name: x[at : at + 8] for name, x in data.items()} for at in (0, 8, 16)]
    loader = pipe.loader([{name: x[i] for name, x in data.items()} for i in range(19)])
    for own, whole in zip(itertools.chain(wholes, loader), 2 * wholes, strict=True):
        loss, expected = pipe.train_step(own), reference(**whole).loss
        expected.backward()
        torch.testing.assert_close(loss, expected.detach(), rtol=0, atol=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    jobs.assert_same_weights(pipe, reference)
    return pipe.plan.digest


def replicated(loss_fn, width=4, **more):
    """With slow links and little state, two replicas beat two stages."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4)) for _ in range(3))
    model = nn.Sequential(*blocks)
    reference, (x, y) = copy.deepcopy(model), torch.randn(2, 8, 512, 4)
    options = {"pipeline": "auto", "micro": "auto", "global_batch": 8, "bytes_per_second": 1e5}
    return ppc.parallelize(model, (x, y), loss_fn=loss_fn, **options | more), reference, x, y


def summed(output, y):
    return (output - y).square().sum()


def check_step(pipe, reference, own, whole):
    """A sum shows it if a row counts twice, or not at all."""
    pipe.zero_grad()
    reference.zero_grad()
    expected = summed(reference(whole[0]), whole[1])
    expected.backward()
    torch.testing.assert_close(pipe.train_step(*own), expected.detach())
    assert_same_gradients(pipe, reference, rtol=1e-3, atol=1e-3)
    return expected.detach()


def pass_batches():
    rank = dist.get_rank()
    pipe, reference, x, y = replicated(summed)
    assert pipe.plan.data == 2
    random_state = torch.get_rng_state().tolist()  # Only rank 0 has searched.

    def check(own, whole):
        expected = check_step(pipe, reference, (x[own], y[own]), (x[whole], y[whole]))
        torch.testing.assert_close(pipe.evaluate([(x[own], y[own])] * 2), 2 * expected)
        loss, outputs = pipe.eval_step(x[own], y[own], return_outputs=True)
        torch.testing.assert_close((loss, outputs), (expected, reference(x[own])))

    if rank == 0:  # A loader that is only made says nothing of the batches.
        assert len(pipe.loader(TensorDataset(x, y))) == 1
    check(slice(3), slice(3))
    check(slice(rank, 8, 2), slice(8))  # as a DistributedSampler gives it
    check_step(pipe, reference, (x[:1], y[:1]), (x[[0, 0]], y[[0, 0]]))  # equal by chance
    check(slice(8), slice(8))
    check(slice(3), slice(3))

    # A loader's batches are shares, even if its samples are all the same.
    twins = TensorDataset(x[[0] * 4], y[[0] * 4])
    (batch,) = pipe.loader(twins)
    expected = check_step(pipe, reference, batch, twins.tensors)
    loader = pipe.loader(twins, training=False)
    torch.testing.assert_close(sum(pipe.eval_step(*each) for each in loader), expected)
    torch.testing.assert_close(pipe.evaluate(each for each in loader), expected)
    torch.testing.assert_close(pipe.eval_step(*twins.tensors), expected)
    with pytest.raises(ppc.Error, match="each of the 2 replicas that ppc chose"):
        pipe.train_step(x + rank, y)

    # These plans are proved only for the short microbatches that even shares end in.
    for samples in (11, 13):
        pipe, reference, x, y = replicated(summed, micro=4, samples=samples, eval_samples=samples)
        assert pipe.plan.data == 2
        rest = x[: samples - 8], y[: samples - 8]
        torch.testing.assert_close(pipe.eval_step(*rest), check_step(pipe, reference, rest, rest))
    with pytest.raises(ppc.Error, match="first batch was the same, but not all of the later"):
        pipe.evaluate([(x, y), (x + rank, y)])

    with pytest.raises(ppc.Error, match="no layout of 3 layers on 2 ranks"):  # found on rank 0
        replicated(summed, micro=3)
    return random_state


def train_within_limit():
    options = {"zero": "auto", "recompute": "auto", "dynamic": {}}
    pipe, reference, x, y = replicated(summed, width=256, memory_bytes=2_400_000, **options)
    check_step(pipe, reference, (x, y), (x, y))
    assert "the peak of" in " ".join(pipe.plan.proved)
    return dict(pipe.plan.choice.settings), pipe.plan.digest


def wait_for_slow_choice():
    dist.barrier()
    return from_first_rank(lambda: time.sleep(6) or "chosen", torch.device("cpu"), seconds=5)


def contrast():
    def loss_fn(output, y):
        scores = output.flatten(1) @ y.flatten(1).T
        return -scores.log_softmax(1).diagonal().mean()

    pipe, reference, x, y = replicated(loss_fn)
    loss_fn(reference(x), y).backward()
    pipe.train_step(x, y)
    assert_same_gradients(pipe, reference, rtol=1e-3, atol=1e-3)
    return pipe.plan.data, pipe.plan.micro


def every_job(rank):
    """In one pair of processes, whose start takes longer than most of these."""
    every = train_llama, pass_batches, train_within_limit, wait_for_slow_choice, contrast
    return {each.__name__: each() for each in every}


@pytest.fixture(scope="module")
def results():
    first, second = run(2, every_job)
    return {name: (first[name], second[name]) for name in first}


def test_a_transformer_trains_as_in_one_process(results):
    assert len(set(results["train_llama"])) == 1


def test_a_whole_batch_counts_once_and_the_choice_draws_no_random_number(results):
    first, second = results["pass_batches"]
    assert first == second


def test_a_limit_changes_the_choice(results):
    first, second = results["train_within_limit"]
    assert first == second
    assert first[0]["recompute"]


def test_the_other_ranks_wait_past_their_timeout_while_rank_0_chooses(results):
    assert results["wait_for_slow_choice"] == ("chosen", "chosen")


def test_a_loss_that_mixes_rows_gets_them_all(results):
    assert results["contrast"] == ((1, 8), (1, 8))


SCRIPT = """
import ppc
import torch
from torch import nn
from torch.utils.data import TensorDataset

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
