"""Two ranks of plain PyTorch, which train with DDP and swap 64 MiB.

With `hang FOLDER`, both send before they receive, and first leave a file in the folder.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

on_gpu = torch.cuda.is_available()
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_default_device("cuda")
dist.init_process_group("nccl" if on_gpu else "gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 3))
model(torch.ones(2, 5)).sum().backward()

peer = 1 - dist.get_rank()
mine, theirs = torch.full((2**24,), float(dist.get_rank())), torch.empty(2**24)
if sys.argv[1] == "hang":
    # Two sends that meet before NCCL has connected the pair are an error, and no hang.
    calls = [(dist.send, mine), (dist.recv, theirs)]
    for call, tensor in calls if peer else reversed(calls):
        call(tensor, peer)
    assert theirs.eq(peer).all()
    Path(sys.argv[2], f"sends-{dist.get_rank()}").touch()
    dist.send(mine, peer)
    dist.recv(theirs, peer)
else:
    swap = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
assert theirs.eq(peer).all()
dist.destroy_process_group()
