"""The plan's groups as process groups, and as a DeviceMesh."""

import itertools
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from ppc._base.errors import bad_input, fault
from ppc._base.values import DTYPE_NAMES

_NUMBERS = itertools.count()
_ON_BOOLEANS = {"SUM": "MAX", "MAX": "MAX", "PRODUCT": "MIN", "MIN": "MIN"}  # any() and all()


class Link(Protocol):
    """It takes flat tensors, and returns once later work may use the result."""

    def all_reduce(self, values: Tensor, takes_largest: bool, /) -> None: ...
    def broadcast(self, values: Tensor, root: int, /) -> None: ...
    def all_gather(self, whole: Tensor, part: Tensor, /) -> None: ...
    def reduce_scatter(self, part: Tensor, whole: Tensor, /) -> None: ...
    def all_to_all(
        self,
        received: Tensor,
        received_counts: Sequence[int],
        sent: Tensor,
        sent_counts: Sequence[int],
        /,
    ) -> None: ...


def flat(tensor: Tensor) -> Tensor:
    """In a type that a plan can carry."""
    values = tensor.detach().contiguous().view(-1)
    return values if values.dtype in DTYPE_NAMES else values.view(torch.uint8)


@contextmanager
def filling(tensor: Tensor) -> Iterator[Tensor]:
    dense = tensor.detach().contiguous()
    yield flat(dense)
    if not tensor.is_contiguous():
        tensor.detach().copy_(dense)


def _ended(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def _reduction(options: Any, tensor: Tensor, allowed: Sequence[str]) -> str:
    operation = getattr(options, "reduceOp", options) or dist.ReduceOp.SUM
    name = next((each for each in allowed if operation == getattr(dist.ReduceOp, each)), None)
    if name is None or tensor.dtype not in DTYPE_NAMES or tensor.dtype == torch.bool:
        raise bad_input(
            f"a group of the plan cannot make this reduction of {tensor.dtype}",
            f"use {' or '.join(allowed)}, on a floating-point type, int32 or int64",
        )
    return name


def _is_checkpointed() -> bool:
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def _refuse_filler(call: str, remedy: str) -> NoReturn:
    raise fault(
        "collective-mismatch",
        f"this replica has no data for a microbatch that others have, and {call} between them has "
        "no part that would leave their results alone",
        f'{remedy}; or give all replicas as many microbatches, as last_batch="drop" does',
    )


class PlanGroup(dist.ProcessGroup):
    """Each call has ended when it returns; on a GPU, as far as the current stream can tell."""

    def __init__(self, ranks: Sequence[int], rank: int, link: Link) -> None:
        super().__init__(ranks.index(rank), len(ranks))
        self.ranks, self.link = list(ranks), link
        self.filling_for: str | None = None  # its name, while this replica runs another's data
        self._name = f"ppc{next(_NUMBERS)}"
        torch._C._distributed_c10d._register_process_group(self._name, self)
        # Under a stand-in for this group, so that the table does not keep it alive.
        table, key = dist.distributed_c10d._world.pg_group_ranks, _Key(self)
        table[key] = {each: index for index, each in enumerate(ranks)}
        weakref.finalize(self, table.pop, key, None)

    @property
    def group_name(self) -> str:
        return self._name

    def getGroupName(self) -> str:  # PyTorch's C++ calls these two
        return self._name

    def getBackendName(self) -> str:
        return "ppc"

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> dist.Work:
        for given in tensors:
            if given.dtype == torch.bool:
                tensor = given.view(torch.uint8)
                name = _ON_BOOLEANS[_reduction(options, tensor, list(_ON_BOOLEANS))]
            else:
                tensor, name = given, _reduction(options, given, ("SUM", "AVG", "MAX", "MIN"))
            if self.filling_for and name == "AVG":
                _refuse_filler("an average", "sum the values together with their count")
            if self.filling_for and name == "SUM" and _is_checkpointed():
                _refuse_filler("a sum inside torch.utils.checkpoint", "use recompute= instead")
            reverse = Tensor.neg_ if tensor.is_floating_point() else Tensor.bitwise_not_
            with filling(tensor) as values:
                self.link.all_reduce(reverse(values) if name == "MIN" else values, name[0] == "M")
                if name == "MIN":
                    reverse(values)
                elif name == "AVG":
                    values.div_(self.size())
        return _ended(tensors)

    def broadcast(self, tensors: list[Tensor], options: Any) -> dist.Work:
        with filling(tensors[0]) as values:
            self.link.broadcast(values, options.rootRank)
        return _ended(tensors)

    def all_gather_single(self, whole: Tensor, part: Tensor, options: Any = None) -> dist.Work:
        _check_parts(whole, part, self.size())
        with filling(whole) as values:
            self.link.all_gather(values, flat(part))
        return _ended(whole)

    def allgather(self, lists: list[list[Tensor]], parts: list[Tensor], options: Any = None) -> Any:
        for outputs, part in zip(lists, parts, strict=True):
            whole = part.new_empty((len(outputs), *part.shape))
            self.all_gather_single(whole, part)
            for output, values in zip(outputs, whole.unbind(), strict=True):
                output.detach().copy_(values)
        return _ended(lists)

    def reduce_scatter_single(self, part: Tensor, whole: Tensor, options: Any = None) -> dist.Work:
        _check_parts(whole, part, self.size())
        name = _reduction(options, part, ("SUM", "AVG"))
        with filling(part) as values:
            self.link.reduce_scatter(values, flat(whole))
            if name == "AVG":
                values.div_(self.size())
        return _ended(part)

    def reduce_scatter(
        self, parts: list[Tensor], lists: list[list[Tensor]], options: Any = None
    ) -> dist.Work:
        for part, inputs in zip(parts, lists, strict=True):
            self.reduce_scatter_single(part, torch.stack([x.detach() for x in inputs]), options)
        return _ended(parts)

    def all_to_all_single(
        self,
        received: Tensor,
        sent: Tensor,
        received_rows: Sequence[int] = (),
        sent_rows: Sequence[int] = (),
        options: Any = None,
    ) -> dist.Work:
        def counts(tensor: Tensor, values: Tensor, rows: Sequence[int]) -> list[int]:
            if not rows:
                return [values.numel() // self.size()] * self.size()
            width = tensor.shape[1:].numel() * tensor.element_size() // values.element_size()
            return [each * width for each in rows]

        if self.filling_for == "data":
            _refuse_filler("an all-to-all", 'send rows out and back in ppc.group("expert")')
        with filling(received) as arriving:
            leaving = flat(sent)
            self.link.all_to_all(
                arriving,
                counts(received, arriving, received_rows),
                leaving,
                counts(sent, leaving, sent_rows),
            )
        return _ended(received)

    def alltoall(self, received: list[Tensor], sent: list[Tensor], options: Any = None) -> Any:
        arriving, leaving = ([each.numel() for each in side] for side in (received, sent))
        joined = received[0].new_empty(sum(arriving))
        self.all_to_all_single(
            joined, torch.cat([x.detach().flatten() for x in sent]), arriving, leaving
        )
        for output, values in zip(received, joined.split(arriving), strict=True):
            output.detach().copy_(values.view_as(output))
        return _ended(received)

    def _each_pair(method: Any) -> Callable[..., dist.Work]:
        def coalesced(self: Any, outputs: Any, inputs: Any, options: Any = None) -> dist.Work:
            for output, given in zip(outputs, inputs, strict=True):
                method(self, output, given, options)
            return _ended(outputs)

        return coalesced

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise bad_input(
            "a group of the plan has no such call",
            "use all_reduce, all_gather, reduce_scatter, broadcast or all_to_all",
        )

    # PyTorch 2.11 has the first name of each pair.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced = _each_pair(all_gather_single)
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = _each_pair(
        reduce_scatter_single
    )
    barrier = gather = scatter = reduce = send = recv = recv_anysource = _refuse


class _Key:
    """It finds the entry of a group in a dict."""

    def __init__(self, group: PlanGroup) -> None:
        self._group, self._hash = weakref.ref(group), hash(group)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (other is not None and other is self._group())


def _check_parts(whole: Tensor, part: Tensor, size: int) -> None:
    if whole.dtype != part.dtype or whole.numel() != size * part.numel():
        raise bad_input(
            f"{size} parts of {part.dtype} {list(part.shape)} do not make a whole of "
            f"{whole.dtype} {list(whole.shape)}",
            "give every member an equal part, and the whole the same dtype",
        )


class PlanMesh(DeviceMesh):
    """It makes no communicator, and talks to no one."""

    def __init__(
        self, device: torch.device, ranks: Any, rank: int, groups: dict[str, PlanGroup]
    ) -> None:
        """`ranks` has an axis for each group."""
        with unset_fake_temporarily(), _disable_current_modes():
            super().__init__(
                device.type,
                torch.as_tensor(ranks, device="cpu"),
                mesh_dim_names=tuple(groups),
                _init_backend=False,
                _rank=rank,
            )
        self._dim_group_names = [each.group_name for each in groups.values()]
        self._pg_registry = {each.group_name: each for each in groups.values()}
        # DTensor remembers its results by equal meshes, and would give back another's groups.
        self._thread_id = -1 - next(_NUMBERS)
        self._lines: dict[Any, DeviceMesh] = {tuple(groups): self}
        for name, each in groups.items() if len(groups) > 1 else ():
            self._lines[name,] = PlanMesh(device, each.ranks, rank, {name: each})

    def __deepcopy__(self, memo: Any) -> "PlanMesh":
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise bad_input(
            "a sharded tensor cannot be pickled, since the file would hold only this rank's part",
            "call pipe.full_state_dict, pipe.save_pretrained or ppc.save_checkpoint on all ranks",
        )

    def __getitem__(self, names: Any) -> DeviceMesh:
        line = self._lines.get((names,) if isinstance(names, str) else tuple(names))
        return super().__getitem__(names) if line is None else line
