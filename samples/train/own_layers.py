"""Trains a list of layers on made-up data: torchrun --nproc-per-node 2 own_layers.py"""

import ppc
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 32)
y = x[:, :10].argmax(dim=1)
layers = [
    nn.Sequential(nn.Linear(32, 128), nn.GELU()),
    nn.Sequential(nn.Linear(128, 128), nn.GELU()),
    nn.Sequential(nn.Linear(128, 128), nn.GELU()),
    nn.Linear(128, 10),
]

model = ppc.capture(layers, F.cross_entropy, example=(x[:8], y[:8]))
plan = ppc.compile(model, pipeline=2, micro=8, accumulation=8, schedule="zb_v")
pipe = ppc.Pipeline(plan, layers, F.cross_entropy)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=3e-3)
is_first = torch.distributed.get_rank() == 0

if is_first:
    print(*(f"proved: {line}" for line in plan.proved), sep="\n")
for step in range(11):
    loss = pipe.train_step(x, y)
    optimizer.step()
    optimizer.zero_grad()
    if is_first and step % 5 == 0:
        print(f"step {step}: loss {loss:.4f}")
