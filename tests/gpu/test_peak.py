"""The proved peak against torch.cuda.max_memory_allocated.

Without a GPU the jobs are smaller, and the measure is the CPU allocator's record.
"""

import functools
import gc

import ppc
import pytest
import torch
import transformers
from measuring import captured, cnn, gpt, mlp, next_token, record, rise
from ranks import run

BF16 = torch.bfloat16
HAS_GPU = torch.cuda.device_count() > 0
SCALE = 8 if HAS_GPU else 1


def llama(dtype=torch.float32):
    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=128 * SCALE,
        intermediate_size=352 * SCALE,
        num_attention_heads=2 * SCALE,
        num_key_value_heads=SCALE,
        vocab_size=1000 * SCALE,
    )
    whole = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return ppc.split(whole), next_token, *torch.randint(1000, (2, 8, 16 * SCALE**2))


dropping_gpt = functools.partial(gpt, 16, 1000 * SCALE, 64 * SCALE, 64 * SCALE, 4, 0.1)
JOBS = {
    "Llama": (llama, None),
    "Llama with autocast": (llama, BF16),
    "Llama in bfloat16": (functools.partial(llama, BF16), None),
    "GPT": (dropping_gpt, None),
    "GPT with autocast": (functools.partial(dropping_gpt, True), BF16),
    "MLP": (functools.partial(mlp, 256 * SCALE**2, 256 * SCALE), None),
    "CNN": (functools.partial(cnn, 16 * SCALE, 64, 8 * SCALE), None),
}


def train(plan, layers, loss_fn, x, y):
    """Returns the bytes that the CPU held for this rank from the start: weights, and data."""
    with ppc.Pipeline(plan, layers, loss_fn) as pipe:
        optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
        if HAS_GPU:  # The warm-up of NCCL is over.
            torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            pipe.train_step(x, y)
            optimizer.step()
            optimizer.zero_grad()
        pipe.eval_step(x, y)
        ends = zip((x, y), (plan.stages[0], plan.stages[-1]), strict=True)
        data = [end for end, stage in ends if stage.rank == pipe.pipeline_rank]
        return sum(each.nbytes for each in (*pipe.parameters(), *pipe.buffers(), *data))


def peak_on_gpu(plan, make):
    """As allocated, and as requested: the proof leaves out the allocator's rounding."""
    train(plan, *make())
    gc.collect()
    with_workspaces = torch.cuda.memory_allocated()  # cuBLAS keeps one for each thread.
    torch._C._cuda_clearCublasWorkspaces()
    workspaces = with_workspaces - torch.cuda.memory_allocated()
    requested = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return torch.cuda.max_memory_allocated() - workspaces, requested - workspaces


def peak_on_cpu(plan, make):
    # What was allocated before the recording must not be freed in it.
    gc.collect()
    job = make()
    originals = [each.detach() for layer in job[0] for each in layer.state_dict().values()]
    with record() as recording:
        held = train(plan, *job)
    del originals
    return (held + rise(recording),) * 2


def ratios(rank, name, world):
    make, autocast = JOBS[name]
    torch.manual_seed(0)
    job, found = make(), {}
    model = captured(job, autocast=autocast)
    sizes = {"pipeline": world, "micro": len(job[2]) // 4, "accumulation": 4, "memory_bytes": 2**40}
    for settings in ({}, {"schedule": "zb_v"}, {"recompute": True}):
        plan = ppc.compile(model, **sizes, **settings)
        assert any(line.startswith("the peak") for line in plan.proved), plan.assumed
        peaks = (peak_on_gpu if HAS_GPU else peak_on_cpu)(plan, make)
        proved = plan.simulate().peak_bytes[rank]
        found[f"{settings} on rank {rank}"] = [peak / proved for peak in peaks]
    return found


@pytest.mark.parametrize(
    ("name", "world"), [*((name, 1) for name in JOBS), ("Llama with autocast", 2)]
)
def test_the_measured_peak_is_below_the_proved_one(name, world, figure):
    found = {key: pair for each in run(world, ratios, name, world) for key, pair in each.items()}
    print(found)
    allocated, requested = zip(*found.values(), strict=True)
    measure = "max_memory_allocated" if HAS_GPU else "the CPU allocator's peak"
    # The proof leaves out cuDNN's workspace, and no counter tells it from the tensors.
    has_workspace = HAS_GPU and name == "CNN"
    figure("with cuDNN, " * has_workspace + measure + " is {:.3f} of the proved peak", *allocated)
    assert min(requested) > 0.7, f"{name}: {found}"
    assert has_workspace or max(requested) <= 1, f"{name}: {found}"
