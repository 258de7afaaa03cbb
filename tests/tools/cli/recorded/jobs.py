"""Small distributed jobs, sound and faulty, that know nothing of ppc.

usage: jobs.py TRACE JOB...

PyTorch is slow to import, so one process forks the ranks of each job in turn, and then moves their
logs from TRACE into TRACE/../JOB. A comment such as `# at: name` marks a line that tests look for.
"""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

JOBS = {}


def job(ranks=2, hangs=0):
    """`hangs` is the least number of ranks that end up waiting for ever."""

    def register(function):
        JOBS[function.__name__] = function, ranks, hangs
        return function

    return register


@job()
def half_into_float(rank):
    for _ in range(3):
        if rank == 0:
            dist.send(torch.ones(4, 8, dtype=torch.float16), 1)  # at: half-send
        else:
            dist.recv(torch.empty(4, 8), 0)  # at: float-recv


@job()
def receiver_aborts(rank):
    if rank == 0:
        dist.send(torch.ones(8, 8), 1)
    else:
        dist.recv(torch.empty(4, 8), 0)
    dist.barrier()


@job()
def broadcast_sizes(rank):
    dist.broadcast(torch.ones(4 + rank), 0)  # at: broadcast
    dist.barrier()


@job(ranks=3)
def skipped_collective(rank):
    dist.all_reduce(torch.ones(2))
    if rank != 1:
        dist.all_reduce(torch.ones(2))  # at: skipped


@job()
def both_isend_first(rank):
    sent = dist.isend(torch.ones(4), 1 - rank)  # at: isend
    received = dist.irecv(torch.empty(4), 1 - rank)
    sent.wait()
    received.wait()


@job()
def batched_exchange(rank):
    operations = [
        dist.P2POp(dist.isend, torch.ones(4), 1 - rank),
        dist.P2POp(dist.irecv, torch.empty(4), 1 - rank),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


@job()
def functional_messages(rank):
    """The operators that torch.compile turns batch_isend_irecv, isend and irecv into."""
    ops, group, peer = torch.ops._c10d_functional, dist.group.WORLD.group_name, 1 - rank
    tensors = [torch.full((4,), float(rank)), torch.empty(4)]
    for result in ops.batch_p2p_ops(["isend", "irecv"], [peer, peer], [0, 0], tensors, group):
        ops.wait_tensor(result)
    assert tensors[1].tolist() == [peer] * 4
    ops.wait_tensor((ops.irecv if rank else ops.isend)(torch.ones(2), peer, 0, group))


@job(ranks=4)
def ring_of_batches(rank):
    """Megatron's interleaved schedule sends both ways round the ring in one batch."""
    after, before = (rank + 1) % 4, (rank - 1) % 4
    calls = [(dist.isend, after), (dist.irecv, before), (dist.isend, before), (dist.irecv, after)]
    for batch in (calls[:2], calls, calls, calls[2:]):
        for work in dist.batch_isend_irecv([dist.P2POp(f, torch.ones(2), to) for f, to in batch]):
            work.wait()


@job(ranks=3)
def skip_connection(rank):
    batches = (
        [[(dist.isend, 1), (dist.isend, 2)]],
        [[(dist.irecv, 0)], [(dist.isend, 2)]],
        [[(dist.irecv, 0), (dist.irecv, 1)]],
    )
    for batch in batches[rank]:
        for work in dist.batch_isend_irecv([dist.P2POp(f, torch.ones(2), to) for f, to in batch]):
            work.wait()


@job()
def crossed_behind_helpers(rank):
    def reduce(depth):
        return reduce(depth - 1) if depth else dist.all_reduce(torch.ones(1))

    for _ in range(2 + rank):
        reduce(50)  # at: deep-validation
    for _ in range(3 - rank):
        reduce(50)  # at: deep-training


@job()
def one_more_validation_batch(rank):
    for _ in range(3 + rank):
        dist.all_reduce(torch.zeros(1))  # at: validation
    for _ in range(4 - rank):
        dist.all_reduce(torch.zeros(1))  # at: training


@job()
def uneven_inputs(rank):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    for epoch in range(2):
        with model.join():
            for _ in range(2 + (epoch + rank) % 2):
                model(torch.ones(2, 2)).sum().backward()


@job()
def chosen_backends(rank):
    import torch.testing._internal.distributed.fake_pg  # a second backend, for a device

    for backend in ("undefined", "cpu:gloo,cuda:fake"):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend=backend))


@job(hangs=2)
def both_recv_first(rank):
    dist.recv(torch.empty(4), 1 - rank)  # at: recv-first
    dist.send(torch.ones(4), 1 - rank)


@job(hangs=1)
def one_rank_sleeps(rank):
    if rank == 1:
        time.sleep(600)  # at: sleep
    dist.barrier()


@job(ranks=3)
def one_rank_raises(rank):
    dist.barrier()
    if rank == 2:
        raise ValueError("no such shard")  # at: raise
    dist.all_reduce(torch.ones(2))


@job(ranks=3, hangs=1)
def skipped_new_group(rank):
    if rank != 2:
        dist.new_group([0, 1])
    dist.new_group([1, 2])  # at: new-group


@job()
def tags_cross(rank):
    post = dist.isend if rank == 0 else dist.irecv
    works = [post(torch.ones(2), 1 - rank, tag=tag) for tag in ((1, 2), (2, 1))[rank]]
    for work in works:
        work.wait()


@job()
def any_source(rank):
    dist.send(torch.ones(2), 1) if rank == 0 else dist.recv(torch.empty(2))


@job(ranks=3)
def every_collective(rank):
    from torch.distributed import _functional_collectives as functional

    def some(count=3):
        return [torch.ones(2) for _ in range(count)]

    pair = dist.new_group([1, 2])
    if rank > 0:
        dist.broadcast(torch.ones(2), 2, group=pair)
    dist.reduce(torch.ones(2), 1, op=dist.ReduceOp.MAX)
    dist.all_gather(some(), torch.ones(2))
    dist.all_gather_into_tensor(torch.empty(6), torch.ones(2))
    dist.reduce_scatter_tensor(torch.empty(2), torch.ones(6))
    dist.reduce_scatter(torch.empty(2), some())
    dist.gather(torch.ones(2), some() if rank == 0 else None, 0)
    dist.scatter(torch.ones(2), some() if rank == 1 else None, 1)
    dist.all_to_all_single(torch.empty(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
    dist.all_gather_object([None] * 3, "x" * rank)
    dist.all_reduce(torch.ones(2), async_op=True).get_future().wait()
    with torch.inference_mode():
        total = torch.ones(2)
        dist.all_reduce(total)
    assert total.tolist() == [3, 3]
    assert functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist() == [3, 3]
    dist.monitored_barrier()
    dist.destroy_process_group()


@job()
def ddp(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(5, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.full((2, 5), float(rank))).sum().backward()  # at: ddp-backward
        assert model.module.weight.grad.unique().tolist() == [1.0]
        optimizer.step()


@job()
def fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
    model(torch.ones(2, 4)).sum().backward()


@job(ranks=3)
def pipelining(rank):
    from torch.distributed import pipelining as pp

    def stage(index, count):
        return pp.PipelineStage(nn.Linear(4, 4), index, count, torch.device("cpu"))

    loss = nn.functional.mse_loss
    for schedule in (
        pp.Schedule1F1B(stage(rank, 3), 6, loss),
        pp.ScheduleGPipe(stage(rank, 3), 6, loss),
        pp.ScheduleInterleaved1F1B([stage(rank, 6), stage(rank + 3, 6)], 6, loss),
    ):
        for _ in range(2):
            inputs = [torch.ones(12, 4)] if rank == 0 else []
            schedule.step(*inputs, target=torch.ones(12, 4) if rank == 2 else None)


def run_rank(function, rank, ranks, store):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    function(rank)


def wait_until_hung(trace, ranks, waiting):
    """Returns once every rank has joined, enough are waiting, and no log has grown lately."""
    before, deadline = None, time.monotonic() + 60
    while time.monotonic() < deadline:
        time.sleep(0.7)
        logs = [path.read_text() for path in sorted(trace.glob("*.jsonl"))]
        joined = [log.splitlines()[-1] for log in logs if '"done"' in log]
        blocked = sum('"wait"' in last for last in joined)
        if logs == before and len(joined) == ranks and blocked >= waiting:
            return
        before = logs


def run_job(name, trace):
    function, ranks, hangs = JOBS[name]
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(function, rank, ranks, Path(scratch, "store"))
            )
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        if hangs:
            wait_until_hung(trace, ranks, hangs)
            for process in processes:
                process.terminate()
        for process in processes:
            process.join(90)
            process.kill()
    folder = trace.parent / name
    folder.mkdir()
    for log in trace.glob("rank-*"):
        log.rename(folder / log.name)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if len(sys.argv) == 2:
        import torch.distributed.pipelining  # once, and not in every rank
    for each in sys.argv[2:] or JOBS:
        run_job(each, Path(sys.argv[1]))
