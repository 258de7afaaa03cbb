"""A dense job for either device, small enough to run for real.

torchrun --nproc-per-node 2 dense.py --device cpu --kind fsdp2 --peaks FOLDER
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WIDTH, ROWS, STEPS, MICROBATCHES = 256, 1024, 3, 4


def blocks(count, device):
    with device:
        return nn.Sequential(
            *(
                nn.Sequential(
                    nn.LayerNorm(WIDTH),
                    nn.Linear(WIDTH, 2 * WIDTH),
                    nn.GELU(),
                    nn.Linear(2 * WIDTH, WIDTH),
                )
                for _ in range(count)
            )
        )


def train(model, device, forward_and_backward=None):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(STEPS):
        x, target = torch.randn(ROWS, WIDTH, device=device), torch.randn(ROWS, WIDTH, device=device)
        if forward_and_backward:
            forward_and_backward(x, target)
        else:
            F.mse_loss(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp(device):
    """DDP starts by broadcasting all weights as one tensor, so only a small model does that."""
    nn.parallel.DistributedDataParallel(nn.Linear(8, 8, device=device))
    model = nn.parallel.DistributedDataParallel(blocks(8, device), bucket_cap_mb=2, init_sync=False)
    train(model, device)


def fsdp2(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = blocks(8, device)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    train(model, device)


def pipeline(device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = blocks(4, device)
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), device)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=F.mse_loss)

    def forward_and_backward(x, target):
        schedule.step(*([x] if stage.is_first else []), target=target if stage.is_last else None)

    train(model, device, forward_and_backward)


def allocations(events):
    """Leaves out what Gloo allocates inside a call, since NCCL would not."""
    for event in events:
        if event.tag == torch._C._profiler._EventType.Allocation:
            yield event
        elif not event.name.startswith(("c10d::", "gloo:")):
            yield from allocations(event.children)


def measured_peak(job):
    """The most bytes that PyTorch's CPU allocator had handed out, by the profiler's events.

    It misses a block that one of Gloo's threads frees, until the address is used again. So each
    tensor that is communicated is kept near 1% of the peak.
    """
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        job()
    events = allocations(profile.kineto_results.experimental_event_tree())
    live, peak = {}, 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        live[event.extra_fields.ptr] = max(event.extra_fields.alloc_size, 0)
        peak = max(peak, sum(live.values()))
    return peak


def main():
    kinds = {"ddp": ddp, "fsdp2": fsdp2, "pipeline": pipeline}
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--kind", choices=kinds, required=True)
    parser.add_argument("--peaks", type=Path, help="on cpu: write each rank's peak to FOLDER/RANK")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    job = kinds[arguments.kind]
    if arguments.peaks:
        peak = measured_peak(lambda: job(device))
        arguments.peaks.mkdir(exist_ok=True)
        (arguments.peaks / str(dist.get_rank())).write_text(str(peak))
    else:
        job(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
