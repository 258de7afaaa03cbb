"""The peer's side of benchmark.py: two long-lived ranks on torch.distributed.pipelining."""

import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from cases import Case, Measurement
from torch.distributed import pipelining

RANKS = 2
PATIENCE_SECONDS = 600
SCHEDULES = {
    "GPIPE": pipelining.ScheduleGPipe,
    "ONE_F_ONE_B": pipelining.Schedule1F1B,
    "INTERLEAVED": pipelining.ScheduleInterleaved1F1B,
    "ZB_V": pipelining.ScheduleZBVZeroBubble,
}


def wave(rows: int, columns: int, seed: int) -> Any:
    """The same values as measure_ppc.cc."""
    steps = torch.arange(rows * columns, dtype=torch.float64)
    return (steps.square() + seed).sin().float().view(rows, columns)


def stage_module(case: Case, stage: int) -> Any:
    modules = []
    first = sum(case.blocks[:stage])
    for index in range(first, first + case.blocks[stage]):
        linear = torch.nn.Linear(case.width, case.width)
        linear.weight.data = wave(case.width, case.width, index) * (2 / math.sqrt(case.width))
        linear.bias.data = wave(1, case.width, -index)[0] * 0.1
        modules += [linear, torch.nn.ReLU()]
    return torch.nn.Sequential(*modules)


def local_stages(case: Case, rank: int) -> list[Any]:
    count = len(case.blocks)
    indices = [rank, count - 1 - rank] if case.schedule == "ZB_V" else range(rank, count, RANKS)
    cpu = torch.device("cpu")
    return [pipelining.PipelineStage(stage_module(case, i), i, count, cpu) for i in indices]


def receive_bytes(stages: list[Any]) -> int:
    tables = [table for stage in stages for table in (stage.args_recv_info, stage.grad_recv_info)]
    infos = [info for table in tables for entry in table.values() for info in entry]
    buffers = [getattr(info, "buffer", None) for info in infos]
    return sum(buffer.nbytes for buffer in buffers if buffer is not None)


def prepare(case: Case, rank: int) -> Callable[[], Measurement]:
    """Returns what takes a turn."""
    stages = local_stages(case, rank)
    schedule = SCHEDULES[case.schedule](
        stages if len(stages) > 1 else stages[0], case.microbatches, torch.nn.functional.mse_loss
    )
    rows = case.rows * case.microbatches
    inputs = [wave(rows, case.width, 100)] if stages[0].is_first else []
    target = wave(rows, case.width, 200) if stages[-1].is_last else None
    parameters = [parameter for stage in stages for parameter in stage.submod.parameters()]
    run = schedule.eval if case.evaluate else schedule.step

    def turn() -> Measurement:
        times = []
        losses: list[Any] = []
        for _ in range(case.steps):
            start = time.perf_counter()
            for parameter in parameters:
                parameter.grad = None
            run(*inputs, target=target, losses=losses, return_outputs=False)
            times.append((time.perf_counter() - start) * 1000)
        return Measurement(
            step_ms=times,
            loss=sum(loss.item() for loss in losses) / case.microbatches,
            gradient_squares=sum(
                p.grad.square().sum().item() for p in parameters if p.grad is not None
            ),
            receive_bytes=receive_bytes(stages),
        )

    return turn


def serve(rank: int, store_file: str, pipe: "Connection[Measurement, Case]") -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_file}", rank=rank, world_size=RANKS)
    current = None
    while True:
        case = pipe.recv()
        if case != current:
            current, turn = case, prepare(case, rank)
        pipe.send(turn())


class TorchRanks:
    def __init__(self, pipes: list["Connection[Case, Measurement]"]) -> None:
        self.pipes = pipes

    def turn(self, case: Case) -> Measurement:
        for pipe in self.pipes:
            pipe.send(case)
        if not all(pipe.poll(PATIENCE_SECONDS) for pipe in self.pipes):
            raise TimeoutError(f"PyTorch did not finish {case}")
        ranks = [pipe.recv() for pipe in self.pipes]
        return Measurement(
            step_ms=max((rank.step_ms for rank in ranks), key=sum),
            loss=sum(rank.loss for rank in ranks),
            gradient_squares=sum(rank.gradient_squares for rank in ranks),
            receive_bytes=max(rank.receive_bytes for rank in ranks),
        )


@contextmanager
def torch_ranks() -> Iterator[TorchRanks]:
    """The ranks sleep between turns, so they take no time from ppc's."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(rank, f"{folder}/store", theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            yield TorchRanks(pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()
