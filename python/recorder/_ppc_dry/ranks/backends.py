"""Stand-ins for ProcessGroupNCCL and ProcessGroupGloo. They make no threads and no connections.

Each makes PyTorch's FakeProcessGroup, which no call ever reaches: `world` takes them all before.
"""

import datetime
import os
import sys
import types
from typing import Any

import torch
import torch.distributed as dist
from _ppc_patches import wrap

from _ppc_dry.ranks.store import Store

_native = torch._C._distributed_c10d
_Fake = _native.FakeProcessGroup
_c10d = dist.distributed_c10d
# PyTorch's C++ keeps neither the Python side of a store nor that of a backend alive.
_kept: list[Any] = []
_nccl_backends: set[int] = set()
ports: list[int] = []  # of each rendezvous so far


class _Kind(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        is_nccl = id(instance) in _nccl_backends
        return isinstance(instance, _Fake) and is_nccl == (cls is ProcessGroupNCCL)


def _make(rank: int, size: int) -> Any:
    _kept.append(_Fake._create_internal(rank, size))
    return _kept[-1]


class ProcessGroupGloo(metaclass=_Kind):
    def __new__(cls, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
        return _make(rank, size)


class ProcessGroupNCCL(metaclass=_Kind):
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    NCCLConfig = types.SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = types.SimpleNamespace()
            self._timeout = datetime.timedelta(minutes=10)

    def __new__(cls, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
        backend = _make(rank, size)
        _nccl_backends.add(id(backend))
        return backend


def _create_store(host: str, port: int, *args: Any, **kwargs: Any) -> Store:
    """Each job, and each init_process_group within it, starts with an empty store."""
    ports.append(port)
    _kept.append(Store(f"{os.environ.get('PPC_DRY_JOB', '')} {len(ports)}"))
    return _kept[-1]  # type: ignore[no-any-return]


def _split_group(
    split: Any, parent_pg: Any = None, split_ranks: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Groups that are split off behave as new ones of the same members do."""
    parent = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    for members in split_ranks:
        if dist.get_rank() in (ranks := [parent[index] for index in members]):
            return dist.new_group(
                ranks,
                backend=kwargs.get("backend") or dist.get_backend(parent_pg),
                use_local_synchronization=True,
                group_desc=kwargs.get("group_desc"),
            )
    return None


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def install() -> None:
    for owner in (_native, _c10d, dist):
        owner.ProcessGroupNCCL = ProcessGroupNCCL
        owner.ProcessGroupGloo = ProcessGroupGloo
    _c10d._NCCL_AVAILABLE = True
    _c10d.default_pg_nccl_timeout = _c10d.default_pg_nccl_timeout or datetime.timedelta(minutes=10)
    _c10d.get_debug_level = lambda: dist.DebugLevel.OFF  # DETAIL would wrap each group in Gloo.
    _Fake.supports_coalescing = property(lambda backend: id(backend) in _nccl_backends)
    _Fake.supports_splitting = False
    for name in ("_set_sequence_number_for_group", "_set_default_timeout", "set_timeout"):
        setattr(_Fake, name, _nothing)
    _native.ProcessGroup.set_timeout = _nothing
    sys.modules["torch.distributed.rendezvous"]._create_c10d_store = _create_store  # type: ignore[attr-defined]
    wrap(_c10d, "split_group", _split_group)
    for name in ("torch.distributed", "torch.distributed.device_mesh"):
        sys.modules[name].split_group = _c10d.split_group  # type: ignore[attr-defined]
