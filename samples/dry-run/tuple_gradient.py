"""A pipeline whose two stages disagree on which members of a tuple have gradients.

    ppc dry-run -- torchrun --nproc-per-node 2 tuple_gradient.py

The first stage waits for a gradient of each output that requires one. The second takes only the
first member of the tuple to be trainable, so the job hangs. With --fixed, it takes every
floating-point member to be.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

MICROBATCHES, ROWS, WIDTH = 4, 1024, 4096
FIXED = "--fixed" in sys.argv


def first_stage(layer: nn.Module) -> None:
    hidden, gate = layer(torch.randn(ROWS, WIDTH).cuda()).chunk(2, dim=1)
    labels = torch.randint(WIDTH, (ROWS,)).cuda()
    outputs = (F.gelu(hidden), gate.sigmoid(), labels)
    for output in outputs:
        dist.send(output.detach(), dst=1)
    trainable = [output for output in outputs if output.requires_grad]
    gradients = [torch.empty_like(output) for output in trainable]
    for gradient in gradients:
        dist.recv(gradient, src=1)
    torch.autograd.backward(trainable, gradients)


def second_stage(layer: nn.Module) -> None:
    hidden, gate, labels = inputs = (
        torch.empty(ROWS, WIDTH, device="cuda"),
        torch.empty(ROWS, WIDTH, device="cuda"),
        torch.empty(ROWS, dtype=torch.long, device="cuda"),
    )
    for buffer in inputs:
        dist.recv(buffer, src=0)
    trainable = [each for each in inputs if each.is_floating_point()] if FIXED else [hidden]
    for each in trainable:
        each.requires_grad_()
    F.cross_entropy(layer(hidden * gate), labels).backward()
    for each in trainable:
        dist.send(each.grad, dst=0)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
is_first = dist.get_rank() == 0
layer = nn.Linear(WIDTH, 2 * WIDTH if is_first else WIDTH).cuda()
run_stage = first_stage if is_first else second_stage
optimizer = torch.optim.AdamW(layer.parameters())
for _ in range(3):
    for _ in range(MICROBATCHES):
        run_stage(layer)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
