"""Pretrains a Llama with the sizes of Llama 3 70B on 64 GPUs, on made-up tokens.

ppc dry-run --device h100 --steps 2 -- torchrun --nnodes 8 --nproc-per-node 8 pretrain.py
"""

import argparse

import ppc
import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--blocks", type=int, default=80)
parser.add_argument("--heads", type=int, default=64, help="each of width 128")
parser.add_argument("--pipeline", type=int, default=4)
parser.add_argument("--tensor", type=int, default=8)
parser.add_argument("--microbatches", type=int, default=5, help="of each replica in a step")
args = parser.parse_args()

config = LlamaConfig(
    num_hidden_layers=args.blocks,
    num_attention_heads=args.heads,
    num_key_value_heads=8,
    hidden_size=128 * args.heads,
    intermediate_size=448 * args.heads,
    vocab_size=128256,
    max_position_embeddings=8192,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config).bfloat16()


def batch(rows: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(config.vocab_size, (rows, 4096))
    return {"input_ids": tokens, "labels": tokens}


pipe = ppc.parallelize(
    model,
    example=batch(1),
    pipeline=args.pipeline,
    tensor=args.tensor,
    sequence_parallel=True,
    zero=3,
    micro=1,
    accumulation=args.microbatches,
    memory_bytes=70 << 30,
)
if torch.distributed.get_rank() == 0:
    print("the plan's peaks:", *pipe.plan.simulate().peak_bytes)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4, fused=True)
torch.manual_seed(pipe.data_rank)
for _ in range(1000):
    pipe.train_step(batch(args.microbatches))
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
