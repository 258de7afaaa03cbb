"""The handle of a posted call. Its results arrive when it is waited for."""

import collections
import itertools
import pickle
import threading
from collections.abc import Callable
from typing import Any

import torch

from _ppc_dry import hub, progress
from _ppc_dry.hollow import mode
from _ppc_dry.ranks.collectives import Gifts

_ids = itertools.count()
# C++ does not keep the Python side of a Work alive, and may wait for one twice.
_unfinished: dict[int, "Work"] = {}
_lately_finished: collections.deque["Work"] = collections.deque(maxlen=1024)


class Work(torch._C._distributed_c10d.Work):
    def __init__(self, waiting: Callable[[], Any], on_device: bool) -> None:
        super().__init__()
        self.id = next(_ids)
        self.on_device = on_device
        self.take: Callable[[Gifts], None] | None = None
        self.tensors: list[torch.Tensor] = []
        self.members: list[Work] | None = None  # of a batch
        self.is_in_open_batch = False
        self._waiting = waiting
        self._source = -1
        self._future: Any = None
        self._lock = threading.RLock()
        _unfinished[self.id] = self

    @classmethod
    def without_a_call(cls, waiting: Callable[[], Any]) -> "Work":
        work = cls(waiting, on_device=False)
        work.members = []
        return work

    def wait(self, timeout: Any = None) -> bool:
        if self.is_in_open_batch:  # NCCL has not started it, and hands out nothing to wait for.
            return True
        with self._waiting():
            self._finish()
        return True

    def _finish(self) -> None:
        with self._lock:
            if self.id not in _unfinished:
                return
            for member in self.members or []:
                member._finish()
            if self.members is None:
                self._receive()
            _lately_finished.append(_unfinished.pop(self.id))
            future, tensors = self._future, self.tensors
            self.take, self.tensors, self._future = None, [], None
        if future is not None:
            future.set_result(tensors)

    def _receive(self) -> None:
        reply, data = hub.ask("wait", id=self.id, threads=threading.active_count())
        self._source = reply.get("from", -1)
        if self.take is not None:
            ends = itertools.pairwise(itertools.accumulate(reply["sizes"], initial=0))
            with mode.turned_off():
                self.take([pickle.loads(data[start:stop]) for start, stop in ends])

    def _has_ended(self) -> bool:
        if self.members is not None:
            return all(each._has_ended() for each in self.members)
        return self.id not in _unfinished or bool(hub.ask("poll", id=self.id)[0]["done"])

    def is_completed(self) -> bool:
        return self._has_ended() and self.wait()

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank

    def result(self) -> list[torch.Tensor]:
        return self.tensors

    def get_future(self) -> Any:
        if self._future is None:
            self._future = torch.futures.Future()
            if self.id not in _unfinished:
                self._future.set_result([])
            elif progress.in_backward():  # DDP waits in C++, in a callback that comes after this.
                torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return self._future


def _wait_for_all(is_wanted: Callable[[Work], bool]) -> None:
    for work in list(_unfinished.values()):
        if work.id in _unfinished and is_wanted(work):
            work.wait()


def synchronize_device() -> None:
    _wait_for_all(lambda work: work.on_device)


def wait_for_future(wait: Any, future: Any) -> Any:
    """A chained future does not say whose it is, so finish calls in turn until it is done."""
    _wait_for_all(lambda work: work._future is not None and not future.done())
    return wait(future)


def collect_forgotten() -> None:
    """Lets go of the tensors of calls that have ended, but that nobody waits for."""
    for work in list(_unfinished.values()):
        if work._future is None and not work.is_in_open_batch and work._has_ended():
            work._finish()
