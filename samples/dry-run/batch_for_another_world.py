"""A DeepSpeed job whose batch sizes were worked out for 12 GPUs, and which is started on 4.

    ppc dry-run -- deepspeed --num_gpus 4 batch_for_another_world.py

DeepSpeed refuses it, but only once the job has waited for its GPUs and built its model. With
--fixed, the config leaves the number of accumulation steps to DeepSpeed.
"""

import argparse

import deepspeed
import torch
import torch.nn.functional as F
from torch import nn

MICRO, WIDTH, CLASSES = 8, 4096, 1000

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
parser.add_argument("--local_rank", type=int, help="given by the deepspeed launcher")
arguments = parser.parse_args()

config = {"train_batch_size": 192, "train_micro_batch_size_per_gpu": MICRO}
if not arguments.fixed:
    config["gradient_accumulation_steps"] = 2

deepspeed.init_distributed("nccl")
model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, CLASSES))
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
while engine.global_steps < 3:
    x = torch.randn(MICRO, WIDTH).cuda()
    labels = torch.randint(CLASSES, (MICRO,)).cuda()
    engine.backward(F.cross_entropy(engine(x), labels))
    engine.step()
