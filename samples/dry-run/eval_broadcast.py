"""An evaluation that works on one node, and fails on two.

    ppc dry-run -- torchrun --nnodes 1 --nproc-per-node 2 eval_broadcast.py
    ppc dry-run -- torchrun --nnodes 2 --nproc-per-node 2 eval_broadcast.py

A rank takes itself for the root of the broadcast if its local rank is 0. So the first rank of the
second node passes its own predictions, which are one fewer than those of rank 0. With --fixed,
the root is told by the global rank.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BATCH, WIDTH, CLASSES, EVAL_SAMPLES = 64, 4096, 1000, 1025
FIXED = "--fixed" in sys.argv

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()

network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, CLASSES)).cuda()
model = nn.parallel.DistributedDataParallel(network, device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    x, labels = torch.randn(BATCH, WIDTH).cuda(), torch.randint(CLASSES, (BATCH,)).cuda()
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

with torch.no_grad():
    shard = torch.randn(EVAL_SAMPLES, WIDTH)[rank::world_size].cuda()
    predictions = network(shard).argmax(dim=1)
lengths = [torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(world_size)]
dist.all_gather(lengths, torch.tensor([len(predictions)], device="cuda"))
is_root = (rank if FIXED else local_rank) == 0
slot = predictions if is_root else predictions.new_empty(int(lengths[0]))
dist.broadcast(slot, src=0)
dist.destroy_process_group()
