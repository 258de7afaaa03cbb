"""A DDP job that checks its losses for an overflow. usage: overflow.py skip|agree|raise|mute"""

import contextlib
import math
import os
import sys

import torch
import torch.distributed as dist

REACTION = sys.argv[1]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
optimizer = torch.optim.SGD([{"params": [each]} for each in model.parameters()])
groups = optimizer.param_groups
optimizer.step()  # as DeepSpeed does, to make the optimizer's state


def is_finite(number):
    return math.isfinite(number)


def microbatch():
    loss = model(torch.randn(8, 1024, device="cuda")).mean()
    checked = loss.detach().clone()
    if REACTION == "agree":
        dist.all_reduce(checked)
    is_fine = not checked.item() > 100 if REACTION == "mute" else is_finite(checked.item())
    if not is_fine and REACTION == "raise":
        raise FloatingPointError
    if is_fine or REACTION == "mute":
        loss.backward()
    return checked, is_fine


while True:
    for index in range(3):
        with model.no_sync() if index < 2 else contextlib.nullcontext():
            loss, is_fine = microbatch()
    for group in groups:  # as ZeRO does
        optimizer.param_groups = [group]
        optimizer.step()
    model.zero_grad()
    if REACTION == "mute" and dist.get_rank() == 0:
        dist.recv(loss, 1)
    elif REACTION == "mute" and is_fine:
        dist.send(loss, 0)
