"""Lets `ppc dry-run` follow the executor, whose C++ knows nothing of the pretended GPU.

The executor runs on the CPU there, and sends all its traffic through torch.distributed.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], object]
DESCRIPTION = "ppc executor"  # of its process groups
_EXECUTORS = itertools.count()


def _host() -> Any:
    return sys.modules.get("_ppc_dry.executors")


def is_running() -> bool:
    return _host() is not None


def adopt(device: torch.device) -> torch.device:
    if is_running():
        _host().adopt(device)
    return device


def executor_options(device: torch.device) -> dict[str, Any]:
    number = next(_EXECUTORS)
    backend = "nccl" if device.type == "cuda" else "gloo"
    return {
        "device": "cpu",
        "dry_run_groups": lambda name, ranks: _Group(f"ppc{number}-{name}", ranks, backend),
    }


def moving_data(forward: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """The executor takes the batch for one that is on its device already."""
    return lambda inputs, data, *rest: forward(inputs, [x.to(device) for x in data], *rest)


def training_step(module: torch.nn.Module) -> AbstractContextManager[None]:
    return _host().training_step(module) if is_running() else nullcontext()


class _Group:
    def __init__(self, name: str, ranks: Sequence[int], backend: str) -> None:
        c10d = dist.distributed_c10d
        # Unlike new_group, this takes a name, and so needs no rank that is not a member.
        self._group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            ranks,
            backend,
            c10d._get_default_store(),
            name,
            timeout=c10d.default_pg_timeout,
            group_desc=DESCRIPTION,
        )
        c10d._world.pg_group_ranks[self._group] = {each: at for at, each in enumerate(ranks)}

    def send(self, tensors: list[Tensor], peer: int) -> Wait:
        return self._exchange(self._group.send, tensors, peer)

    def receive(self, tensors: list[Tensor], peer: int) -> Wait:
        return self._exchange(self._group.recv, tensors, peer)

    def _exchange(self, start: Any, tensors: list[Tensor], peer: int) -> Wait:
        works = [start([each], peer, 0) for each in _placed(tensors)]
        return lambda: [each.wait() for each in works]

    def all_reduce(self, tensors: list[Tensor], takes_largest: bool) -> Wait:
        operation = dist.ReduceOp.MAX if takes_largest else dist.ReduceOp.SUM
        return self._start(dist.all_reduce, tensors, op=operation)

    def broadcast(self, tensors: list[Tensor], root: int) -> Wait:
        return self._start(dist.broadcast, tensors, group_src=root)

    def all_gather(self, tensors: list[Tensor]) -> Wait:
        return self._group._allgather_base(*_placed(tensors)).wait  # type: ignore[no-any-return]

    def reduce_scatter(self, tensors: list[Tensor]) -> Wait:
        return self._group._reduce_scatter_base(*_placed(tensors)).wait  # type: ignore[no-any-return]

    def all_to_all(self, tensors: list[Tensor], received: list[int], sent: list[int]) -> Wait:
        return self._start(dist.all_to_all_single, tensors, received, sent)

    def _start(self, call: Any, tensors: list[Tensor], *arguments: Any, **keywords: Any) -> Wait:
        work = call(*_placed(tensors), *arguments, **keywords, group=self._group, async_op=True)
        return work.wait  # type: ignore[no-any-return]


def _placed(tensors: list[Tensor]) -> list[Tensor]:
    return [_host().on_device(each).detach() for each in tensors]
