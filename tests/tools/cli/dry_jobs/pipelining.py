"""torch.distributed.pipelining, with its 1F1B, interleaved and ZB-V schedules.

torchrun --nproc-per-node 4 pipelining.py
"""

import torch
import torch.distributed as dist
from common import VOCABULARY, WIDTH, Block, random_tokens, run, token_loss
from torch import nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleInterleaved1F1B,
    ScheduleZBVZeroBubble,
)

MICROBATCHES = 4


def stage_of(index, count):
    layers = [Block()]
    if index == 0:
        layers.insert(0, nn.Embedding(VOCABULARY, WIDTH))
    if index == count - 1:
        layers.append(nn.Linear(WIDTH, VOCABULARY))
    device = torch.device("cuda", torch.cuda.current_device())
    return PipelineStage(nn.Sequential(*layers).to(device, torch.bfloat16), index, count, device)


def train(kind, indices):
    stages = [stage_of(index, len(indices) * dist.get_world_size()) for index in indices]
    schedule = kind(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=token_loss)
    optimizer = torch.optim.AdamW([each for stage in stages for each in stage.submod.parameters()])
    has_first = any(stage.is_first for stage in stages)
    has_last = any(stage.is_last for stage in stages)
    torch.manual_seed(0)
    for _ in range(2):
        tokens, labels = random_tokens(MICROBATCHES)
        inputs, losses = [tokens] if has_first else [], []
        schedule.step(*inputs, target=labels if has_last else None, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
    if has_last:
        print(f"{kind.__name__}: loss {torch.stack(losses).mean().item():.3f}")


def main():
    rank, size = dist.get_rank(), dist.get_world_size()
    train(Schedule1F1B, [rank])
    train(ScheduleInterleaved1F1B, [rank, rank + size])
    train(ScheduleZBVZeroBubble, [rank, 2 * size - 1 - rank])


if __name__ == "__main__":
    run(main)
