"""Tiny models, and three steps of AdamW beside one process."""

import copy

import ppc
import torch
import torch.distributed as dist
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
JOB = {"pipeline": 2, "micro": 2, "accumulation": 3}
# With AdamW's usual eps, rounding decides the sign of a step where the gradient is near zero.
ADAM = {"lr": 1e-2, "eps": 1e-5}


def llama(**sizes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes))


def mixtral(**sizes):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SIZES | {"num_local_experts": 4} | sizes)
    return transformers.MixtralForCausalLM(config)


def batch(rows, length=8, seed=0):
    tokens = torch.randint(64, (rows, length), generator=torch.Generator().manual_seed(seed))
    labels = tokens.clone()
    labels[::3, : length // 2] = -100
    return {"input_ids": tokens, "labels": labels}


def share(pipe, whole):
    """The first replicas are filled first, so a short batch leaves the last with little or none."""
    rows = pipe.plan.micro * pipe.plan.accumulation
    return {name: x[pipe.data_rank * rows :][:rows] for name, x in whole.items()}


def start(model, **options):
    """The pipeline, and a copy of the model for one process."""
    reference = copy.deepcopy(model)
    return ppc.parallelize(model, example=batch(2), **JOB | options), reference


def train(pipe, reference, optimizers=None, steps=(0, 1, 2), length=6):
    """The last step is short, and the second has a microbatch with no labels."""
    optimizers = optimizers or [
        torch.optim.AdamW(x.parameters(), **ADAM) for x in (pipe, reference)
    ]
    for step in steps:
        whole = batch(3 if step == 2 else 6 * pipe.plan.data, length if step else 8, step)
        if step == 1:
            whole["labels"][-2:] = -100
        loss, expected = pipe.train_step(share(pipe, whole)), reference(**whole).loss
        expected.backward()
        torch.testing.assert_close(loss, expected.detach(), rtol=0, atol=1e-4)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.5), norm, rtol=1e-4, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return optimizers


def assert_same_weights(pipe, reference):
    state = pipe.full_state_dict()
    if dist.get_rank() == 0:
        torch.testing.assert_close(dict(state), dict(reference.state_dict()), rtol=0, atol=1e-4)


def assert_same_evaluation(pipe, reference):
    """The first replica has more batches than the others, and a larger one than a step takes."""
    batches = [batch(7, seed=7), batch(1, seed=8), batch(3, seed=9)]
    own = batches if pipe.plan.data == 1 else [batches[:2], batches[2:], [], []][pipe.data_rank]
    whole = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
    with torch.no_grad():
        expected = reference(**whole).loss
    torch.testing.assert_close(pipe.evaluate(own), expected, rtol=0, atol=1e-4)
