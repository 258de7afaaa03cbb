"""Tensor, sequence and loss parallelism with DTensor, on a mesh whose other axis is FSDP2.

torchrun --nproc-per-node 4 sequence_parallel.py
"""

import torch
import torch.distributed as dist
from common import Decoder, random_tokens, run, token_loss
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

SEQUENCE = Shard(1)


def gather_sequence():
    return PrepareModuleInput(input_layouts=(SEQUENCE,), desired_input_layouts=(Replicate(),))


def block_plan():
    return {
        "attention_norm": SequenceParallel(),
        "attention": gather_sequence(),
        "attention.query": ColwiseParallel(),
        "attention.key": ColwiseParallel(),
        "attention.value": ColwiseParallel(),
        "attention.out": RowwiseParallel(output_layouts=SEQUENCE),
        "feed_forward_norm": SequenceParallel(),
        "feed_forward": gather_sequence(),
        "feed_forward.up": ColwiseParallel(),
        "feed_forward.down": RowwiseParallel(output_layouts=SEQUENCE),
    }


def main():
    shape = (dist.get_world_size() // 2, 2)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    model = Decoder(layers=2).cuda()
    ends = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=SEQUENCE),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=SEQUENCE, use_local_output=False),
    }
    parallelize_module(model, mesh["tensor"], ends)
    for block in model.blocks:
        parallelize_module(block, mesh["tensor"], block_plan())
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])

    optimizer = torch.optim.AdamW(model.parameters())
    # The ranks of a tensor group must read the same tokens.
    torch.manual_seed(mesh["data"].get_local_rank())
    for _ in range(2):
        tokens, labels = random_tokens(2)
        with loss_parallel():
            loss = token_loss(model(tokens), labels)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.full_tensor().item():.3f}")


if __name__ == "__main__":
    run(main)
