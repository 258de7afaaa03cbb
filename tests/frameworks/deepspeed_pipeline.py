"""Trains a two-stage DeepSpeed pipeline on CPU. usage: deepspeed_pipeline.py SAMPLES"""

import sys

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

# Only inference uses this extension, which DeepSpeed would otherwise compile at start.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
layers = [nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)]
model = PipelineModule(layers, 2, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform")
samples = int(sys.argv[1])
data = torch.utils.data.TensorDataset(torch.randn(samples, 16), torch.randint(4, (samples,)))
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    training_data=data,
    config={"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 4},
)
for _ in range(5):
    engine.train_batch()
