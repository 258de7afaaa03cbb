"""Prints the optimizer that DeepSpeed builds for each job. usage: deepspeed_optimizers.py JOBS"""

import json
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn


def optimizer_of(config: dict, stages: int) -> str:
    layers = [nn.Linear(8, 8), nn.Linear(8, 8)]
    model = PipelineModule(layers, stages) if stages > 1 else nn.Sequential(*layers)
    try:
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
        )
    except NotImplementedError:
        return "refused"
    return type(engine.optimizer).__name__


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
names = [optimizer_of(*job) for job in json.loads(Path(sys.argv[1]).read_text())]
if torch.distributed.get_rank() == 0:
    Path("optimizers.json").write_text(json.dumps(names))
