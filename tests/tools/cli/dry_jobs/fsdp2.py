"""A Llama under FSDP2: built on the meta device, in mixed precision, saved and resumed.

torchrun --nproc-per-node 4 fsdp2.py
"""

import torch
import torch.distributed.checkpoint as dcp
from common import VOCABULARY, WIDTH, random_tokens, run
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM


def sharded_model():
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=policy)
    model.to_empty(device="cuda")
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.02)
    # to_empty left the rotary frequencies unset.
    model.model.rotary_emb = type(model.model.rotary_emb)(config).cuda()
    return model


def train(model, optimizer, steps):
    for _ in range(steps):
        tokens, _ = random_tokens(2)
        model(input_ids=tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def main():
    model = sharded_model()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 2)

    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.save(state, checkpoint_id="checkpoint")
    dcp.load(state, checkpoint_id="checkpoint")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, optimizer, 1)


if __name__ == "__main__":
    run(main)
