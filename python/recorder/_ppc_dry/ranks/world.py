"""The recorder of a dry run. It logs each call as `ppc record` does, and posts it to the hub."""

import collections
import functools
import itertools
import os
import pickle
from typing import Any

import torch
from _ppc_calls import OPERATORS, describe_call, tensors_in
from _ppc_hooks import Group, Recorder, hook_process
from _ppc_patches import wrap

from _ppc_dry import facts, hub, progress, start
from _ppc_dry.hollow import blocks, mode, places
from _ppc_dry.hollow.values import TRUE
from _ppc_dry.ranks import backends, graphs
from _ppc_dry.ranks import work as works
from _ppc_dry.ranks.collectives import Gifts, Member, Share
from _ppc_dry.ranks.graphs import Graph
from _ppc_dry.ranks.parcels import Parcel
from _ppc_dry.ranks.work import Work

_c10d = torch.distributed.distributed_c10d


def _is_nccl(group: Group) -> bool:
    return "nccl" in group.backend


def _check_for_nccl(name: str, tensors: list[torch.Tensor]) -> None:
    """Raises what ProcessGroupNCCL would."""
    if name == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    for tensor in tensors:
        if blocks.place_of(tensor) == places.HOST:
            raise RuntimeError("No backend type associated with device type cpu")
        if name in ("send", "recv_") and blocks.extent(tensor) != tensor.numel():
            raise ValueError("Tensors for P2P must be non-overlapping and dense")


def _with_check_of_devices(share: Share, tensor: torch.Tensor, group: Group) -> Share:
    """NCCL refuses two members on one device, as when a script forgets set_device."""
    name = places.name_of(place) if (place := blocks.place_of(tensor)) >= 0 else ""

    def take(gifts: Gifts) -> None:
        users: dict[bytes | None, int] = {}
        for rank, gift in zip(group.ranks, gifts, strict=True):
            used = gift.pop().data
            if used and users.setdefault(used, rank) != rank:
                raise torch.distributed.DistBackendError(
                    f"Duplicate GPU detected: ranks {users[used]} and {rank} are both on "
                    f"{used.decode()}; call torch.cuda.set_device(local_rank) first"
                )
        if share.take is not None:
            share.take(gifts)

    return Share([*share.gift, Parcel(TRUE, name.encode())], take, share.signature)


class DryRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__(_c10d, os.path.join(hub.folder(), "trace"))
        self._worlds = 0
        self._batch: list[Work] | None = None

    def _reset(self) -> None:
        super()._reset()
        self._connected: set[int] = set()  # the groups that have had a collective
        self._meetings: Any = collections.defaultdict(itertools.count)  # by group

    # Groups

    def new_group(self, create: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = self._log
        result = super().new_group(create, *args, **kwargs)
        if self._log is not earlier:
            self._join(self._groups[result[0]], result[0].rank())
        return result

    def _join(self, group: Group, rank: int) -> None:
        progress.rank = rank
        self.note_step(progress.steps_done)  # A fault may end the run before its first step.
        self._worlds += 1
        job = os.environ.get("PPC_DRY_JOB", "")
        hub.ask(
            "join",
            world=f"{job} {self._worlds} {len(group.ranks)}",
            rank=rank,
            size=len(group.ranks),
            job=job,
            task=int(os.environ["PPC_DRY_TASK"]) if start.task_pid == os.getpid() else None,
            node=int(os.environ.get("PPC_DRY_NODE", 0)),
        )
        # All ranks reach the hub, but in the real job only those with one port would meet.
        where = "".join(f" on port {port}" for port in backends.ports[-1:])
        self._meet(self._work(0, group), group, Share([], None, "a rendezvous" + where)).wait()

    # Posts

    def _call(self, name: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
        schema = operator._schema
        first = tensors_in(args)[0]
        if first.is_meta:
            return self.patches.call_device_kernel(operator, args, kwargs)
        if name not in OPERATORS:
            facts.give_up(f"the dry run does not know `{schema.name}`", "use PyTorch 2.13")
        arguments = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        group = self._group(arguments["process_group"], self._device_of(name, first))
        if Graph.capturing is not None and _is_nccl(group):
            post = functools.partial(self._issue, name, graphs.likeness(arguments), group)
            work = Work.without_a_call(Graph.capturing.hold(post))
        else:
            work = self._issue(name, arguments, group)
        work.tensors = tensors_in(args[0]) if work.take or Graph.capturing else []
        if not schema.returns:
            work.wait()
            return None
        return work.boxed() if len(schema.returns) == 1 else (args[0], work.boxed())

    def _issue(self, name: str, arguments: dict[str, Any], group: Group) -> Work:
        fields = describe_call(name, arguments, group.ranks)
        if fields.get("peer") == -1:
            raise ValueError(f"the peer is not in this group of {len(group.ranks)} ranks")
        with mode.turned_off():
            member = Member(name, arguments, group.ranks.index(progress.rank), len(group.ranks))
            if _is_nccl(group):
                _check_for_nccl(name, [*member.inputs, *member.outputs])
            share = member.share(fields.get("reduce", ""))
        is_first = _is_nccl(group) and group.number not in self._connected
        if is_first and member.inputs + member.outputs and fields["op"] not in ("send", "recv"):
            self._connected.add(group.number)
            share = _with_check_of_devices(share, (member.inputs + member.outputs)[0], group)
        work = self._work(post := self._post(fields, group.number), group)
        if name == "recv_any_source_":
            self._any_source.add(post)
        if fields["op"] in ("send", "recv"):
            self._exchange(work, group, share, fields)
        else:
            self._meet(work, group, share)
        if self._batch is not None and _is_nccl(group):
            work.is_in_open_batch = True
            self._batch.append(work)
        return work

    @staticmethod
    def _device_of(name: str, tensor: torch.Tensor) -> str:
        place = blocks.place_of(tensor)
        is_host = place == places.HOST or (place == places.UNPLACED and "barrier" in name)
        return "cpu" if is_host else "cuda"

    def _work(self, post: int, group: Group) -> Work:
        work = Work(lambda: self._waiting(post, work), _is_nccl(group))
        return work

    def _meet(self, work: Work, group: Group, share: Share) -> Work:
        key = f"{_channel(group)} {next(self._meetings[group.number])}"
        work.take = share.take
        hub.tell(
            "meet",
            pickle.dumps(share.gift),
            id=work.id,
            key=key,
            index=group.ranks.index(progress.rank),
            members=len(group.ranks),
            signature=share.signature,
        )
        return work

    @staticmethod
    def _exchange(work: Work, group: Group, share: Share, fields: dict[str, Any]) -> None:
        own = group.ranks.index(progress.rank)
        peer = group.ranks.index(fields["peer"]) if "peer" in fields else -1
        source, target = (own, peer) if fields["op"] == "send" else (peer, own)
        tag = 0 if _is_nccl(group) else fields.get("tag", 0)
        work.take = share.take
        hub.tell(
            fields["op"],
            pickle.dumps(share.gift),
            id=work.id,
            channel=f"{_channel(group)} {target} {tag}",
            signature=share.signature,
            **{"from": source},
        )

    # Waits. A Work logs its own, also when C++ waits for it.

    def _hook_functional_operators(self, present: set[str]) -> None:
        pass

    def _hook_waits(self) -> None:
        wrap(torch._C.Future, "wait", works.wait_for_future)
        _c10d.ProcessGroup._start_coalescing = lambda group, device: self._open_coalescing()
        _c10d.ProcessGroup._end_coalescing = lambda group, device: self._close_coalescing()

    def _open_coalescing(self) -> None:
        if Graph.capturing is not None:
            Graph.capturing.hold(self._open_coalescing)
            return
        self._open_batch()
        self._batch = self._batch or []

    def _close_coalescing(self) -> Work | None:
        """As on NCCL, a batch has one Work."""
        if Graph.capturing is not None:
            return Work.without_a_call(Graph.capturing.hold(self._close_coalescing))
        self._thread.depth -= 1
        members, self._batch = self._batch, None
        if not members:
            return None
        first = self._thread.batch[0]
        batch = Work(lambda: self._waiting(first), on_device=True)
        batch.members = members
        for member in members:
            member.is_in_open_batch = False
        return batch

    def note_step(self, count: int) -> None:
        if self._log is not None:
            self._log.write("step", count=count)
        works.collect_forgotten()


def _channel(group: Group) -> str:
    return _name_of(group.name, tuple(group.ranks))


@functools.cache
def _name_of(name: str, ranks: tuple[int, ...]) -> str:
    """Ranks that are out of step in new_group give one name to different groups."""
    return f"{name} {hash(ranks)}"


recorder = DryRecorder()


def install() -> None:
    hook_process(recorder, _c10d)
    recorder.hook_calls()  # before the ranks are forked, which then share it
    for name in ("init_process_group", "batch_isend_irecv"):
        setattr(torch.distributed, name, getattr(_c10d, name))
