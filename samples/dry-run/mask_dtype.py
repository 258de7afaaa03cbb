"""A pipeline that sends its attention mask as fp16, and receives it in the training precision.

    ppc dry-run -- torchrun --nproc-per-node 2 mask_dtype.py

That worked while the job trained in fp16. In fp32, the receiver expects twice the bytes that are
sent, and NCCL does not check. With --fixed, both ends use the mask's own dtype.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

BATCH, LENGTH, WIDTH = 8, 1024, 4096
PRECISION = torch.float32
FIXED = "--fixed" in sys.argv


def first_stage(layer: nn.Module) -> None:
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    hidden = layer(torch.randn(BATCH, LENGTH, WIDTH, dtype=PRECISION, device="cuda"), mask)
    dist.send(hidden.detach().contiguous(), dst=1)
    dist.send(mask.half(), dst=1)
    gradient = torch.empty(hidden.shape, dtype=PRECISION, device="cuda")
    dist.recv(gradient, src=1)
    hidden.backward(gradient)


def second_stage(layer: nn.Module) -> None:
    hidden = torch.empty(BATCH, LENGTH, WIDTH, dtype=PRECISION, device="cuda")
    mask = torch.empty(LENGTH, LENGTH, dtype=torch.half if FIXED else PRECISION, device="cuda")
    dist.recv(hidden, src=0)
    dist.recv(mask, src=0)
    layer(hidden.requires_grad_(), mask.bool()).square().mean().backward()
    dist.send(hidden.grad, dst=0)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
layer = nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, batch_first=True).to("cuda", PRECISION)
run_stage = first_stage if dist.get_rank() == 0 else second_stage
optimizer = torch.optim.AdamW(layer.parameters())
for _ in range(3):
    run_stage(layer)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
