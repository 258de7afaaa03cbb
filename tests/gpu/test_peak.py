"""The proved peak against torch.cuda.max_memory_allocated."""

import functools
import gc

import ppc
import pytest
import torch
import transformers
from measuring import captured, cnn, gpt, mlp, next_token
from ranks import run

BF16 = torch.bfloat16


def llama(dtype=torch.float32):
    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=8000,
    )
    whole = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return ppc.split(whole), next_token, *torch.randint(8000, (2, 8, 1024))


JOBS = {
    "GPT": (functools.partial(gpt, 16, 8000, 512, 512, 4, 0.1), None),
    "GPT with autocast": (functools.partial(gpt, 16, 8000, 512, 512, 4, 0.1, True), BF16),
    "Llama": (llama, None),
    "Llama with autocast": (llama, BF16),
    "Llama in bfloat16": (functools.partial(llama, BF16), None),
    "MLP": (functools.partial(mlp, 16384, 2048), None),
    "CNN": (functools.partial(cnn, 128, 64, 64), None),
}


def measure(model, job, **settings):
    """The proved peak and the measured one, beyond what the libraries hold throughout."""
    layers, loss_fn, x, y = job
    plan = ppc.compile(model, micro=len(x) // 4, accumulation=4, memory_bytes=2**40, **settings)
    assert any(line.startswith("the peak") for line in plan.proved), plan.assumed
    with ppc.Pipeline(plan, layers, loss_fn) as pipe:
        optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            pipe.train_step(x, y)
            optimizer.step()
            optimizer.zero_grad()
        pipe.eval_step(x, y)
        proved = plan.simulate().peak_bytes[pipe.pipeline_rank]
    peak = torch.cuda.max_memory_allocated()
    del job, layers, pipe, optimizer
    gc.collect()
    return proved, peak


def ratios(rank, name, world):
    make, autocast = JOBS[name]
    torch.manual_seed(0)
    model, found = captured(make(), autocast=autocast), {}
    for settings in ({}, {"schedule": "zb_v"}, {"recompute": True}):
        proved, peak = measure(model, make(), pipeline=world, **settings)
        gc.collect()
        workspaces = torch.cuda.memory_allocated()  # cuBLAS keeps one for each thread.
        found[f"{settings} on rank {rank}"] = (peak - workspaces) / proved
    return found


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="reads CUDA's allocator")
@pytest.mark.parametrize(
    ("name", "world"), [*((name, 1) for name in JOBS), ("Llama with autocast", 2)]
)
def test_the_measured_peak_is_below_the_proved_one(name, world):
    found = {key: ratio for each in run(world, ratios, name, world) for key, ratio in each.items()}
    assert all(0.7 < ratio <= 1 for ratio in found.values()), found
