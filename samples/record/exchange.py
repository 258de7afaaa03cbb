"""Two ranks swap a tensor. This finishes on Gloo, and hangs on NCCL once the tensor is large."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
peer = 1 - dist.get_rank()
mine, theirs = torch.ones(1024), torch.empty(1024)
sent = dist.isend(mine, peer)
received = dist.irecv(theirs, peer)
sent.wait()
received.wait()
dist.destroy_process_group()
