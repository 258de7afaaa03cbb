"""The side of torch.distributed.pipelining."""

from collections.abc import Callable
from typing import Any

import ppc
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

SCHEDULES = {
    "one_f_one_b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zb_v": pipelining.ScheduleZBVZeroBubble,
}
TITLES = {"one_f_one_b": "1F1B", "interleaved": "Interleaved", "zb_v": "ZB-V"}


class Stage(pipelining.PipelineStage):  # type: ignore[misc]
    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """At the turn of a V, PyTorch 2.11 warms up a rank's link to itself, which Gloo lacks."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != dist.get_rank()]


def step_of(
    stages: list[Any], schedule: str, microbatches: int, loss_fn: Any, x: Any, y: Any
) -> Callable[[], list[torch.Tensor]]:
    """The step returns the microbatches' losses, on the rank that has the last stage."""
    runner = SCHEDULES[schedule](stages if len(stages) > 1 else stages[0], microbatches, loss_fn)
    inputs, target = [x] * stages[0].is_first, y if stages[-1].is_last else None

    def step() -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        runner.step(*inputs, target=target, losses=losses, return_outputs=False)
        return [loss.detach() for loss in losses]

    return step


def step_like(
    plan: ppc.Plan, layers: list[nn.Module], loss_fn: Any, x: Any, y: Any
) -> Callable[[], list[torch.Tensor]]:
    """With the plan's stages, schedule and microbatches."""
    stages = [
        Stage(nn.Sequential(*(layers[i] for i in stage.layers)), index, len(plan.stages), x.device)
        for index, stage in enumerate(plan.stages)
        if stage.rank == dist.get_rank()
    ]
    return step_of(stages, plan.schedule, plan.accumulation, loss_fn, x, y)
