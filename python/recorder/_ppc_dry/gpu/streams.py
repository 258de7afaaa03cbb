"""Streams and events. All work is done at once, so they order nothing."""

import itertools
import threading
import time
from typing import Any

import torch

from _ppc_dry.hollow import places
from _ppc_dry.ranks import work

_ids = itertools.count(1)


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        index = None if device is None else torch.device(device).index
        self.device_index = places.current if index is None else index
        self.device = torch.device("cuda", self.device_index)
        self.device_type = 1
        self.priority = priority
        self.stream_id = self.cuda_stream = self.native_handle = kwargs.get("stream_id", next(_ids))
        self._outer: list[Stream] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return hash(self.stream_id)

    def __enter__(self) -> "Stream":
        self._outer.append(current())
        make_current(self)
        return self

    def __exit__(self, *error: object) -> None:
        make_current(self._outer.pop())

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = torch.device("cuda", places.current)
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return max(1e-3, (end._time - self._time) * 1000)

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


_thread = threading.local()


def default(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current(device: Any = None) -> Stream:
    return getattr(_thread, "stream", None) or default(device)


def make_current(stream: Stream | None) -> None:
    if stream is not None:
        _thread.stream = stream if stream.stream_id else None


def synchronize(device: Any = None) -> None:
    work.synchronize_device()
