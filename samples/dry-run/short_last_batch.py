"""A DeepSpeed pipeline that trains for 195 steps, and fails in the next.

    ppc dry-run -- deepspeed --num_gpus 2 short_last_batch.py

DeepSpeed tells the next stage the shape of an activation once, and reuses the buffer. The epoch
ends in a microbatch of 80 rows, which meets a buffer of 128. With --fixed, the loader drops it.
"""

import argparse

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

SAMPLES, FEATURES, WIDTH, CLASSES = 50_000, 16, 4096, 1000

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
parser.add_argument("--local_rank", type=int, help="given by the deepspeed launcher")
arguments = parser.parse_args()

deepspeed.init_distributed("nccl")
model = PipelineModule(
    [nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Linear(WIDTH, CLASSES)],
    num_stages=2,
    loss_fn=nn.CrossEntropyLoss(),
    partition_method="uniform",
)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    training_data=torch.utils.data.TensorDataset(
        torch.randn(SAMPLES, FEATURES), torch.randint(CLASSES, (SAMPLES,))
    ),
    config={
        "train_batch_size": 256,
        "train_micro_batch_size_per_gpu": 128,
        "dataloader_drop_last": arguments.fixed,
    },
)
for _ in range(200):
    engine.train_batch()
