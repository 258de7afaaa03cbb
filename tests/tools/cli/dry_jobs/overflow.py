"""A DDP job that checks its loss for an overflow. usage: overflow.py skip|agree|raise STEPS"""

import math
import os
import sys

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
optimizer = torch.optim.SGD(model.parameters())
for _ in range(int(sys.argv[2])):
    loss = model(torch.randn(8, 1024, device="cuda")).mean()
    checked = loss.detach().clone()
    if sys.argv[1] == "agree":
        dist.all_reduce(checked)
    if not math.isfinite(checked.item()):
        if sys.argv[1] == "raise":
            raise FloatingPointError
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
