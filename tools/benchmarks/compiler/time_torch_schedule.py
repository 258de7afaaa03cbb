"""Prints the CPU seconds that PyTorch takes to build and simulate an interleaved schedule.

usage: time_torch_schedule.py RANKS STAGES_PER_RANK MICROBATCHES
"""

import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.testing._internal.distributed.fake_pg import FakeStore


def main() -> None:
    ranks, chunks, microbatches = map(int, sys.argv[1:])
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    cpu = torch.device("cpu")
    stages = [
        pipelining.PipelineStage(torch.nn.Identity(), chunk * ranks, chunks * ranks, cpu)
        for chunk in range(chunks)
    ]
    start = time.process_time()
    schedule = pipelining.ScheduleInterleaved1F1B(
        stages, microbatches, torch.nn.functional.mse_loss
    )
    constructing = time.process_time() - start
    # The simulator refuses the cells that have no microbatch, such as UNSHARD.
    for actions in schedule.pipeline_order_with_comms.values():
        actions[:] = [action for action in actions if action.microbatch_index is not None]
    start = time.process_time()
    schedule._simulate()
    print(constructing + time.process_time() - start)


if __name__ == "__main__":
    main()
