"""Lets the ranks work together between steps, within a deadline.

torch.distributed's collectives would wait for half an hour, and could not say for whom. So the
ranks meet in the store, and only large tensors travel over Gloo. This needs no executor, and so
still works when the pipeline has been closed or has failed.
"""

import functools
import io
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ppc._base.errors import Diagnostic, Error, bad_input

T = TypeVar("T")

_VALUE_BYTES = 4 << 20  # The store takes no value over 8 MiB.
_SMALL_BYTES = 64 << 10  # A tensor up to this size travels through the store.
_MESSAGE_BYTES = 64 << 20


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def loads(data: bytes) -> Any:
    """Tensors arrive on the host, and not on their sender's device."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def is_dense(value: object) -> bool:
    """Whether this is a tensor that its shape, dtype and bytes describe."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not value.is_quantized
    )


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def _failure(message: str, remedy: str, culprit: int | None) -> Error:
    return Error([Diagnostic("run-failed", message, remedy)], culprit)


class Team:
    """All ranks of a job. `name` is the same on all of them, and no other team has it."""

    def __init__(
        self,
        name: str = "",
        rank: int = 0,
        world: int = 1,
        store_host: int | None = None,
        timeout: float = 600,
    ) -> None:
        self.name = name
        self.rank = rank
        self.world = world
        self.store_host = store_host
        self.timeout = timeout
        self.lost: Error | None = None  # Once a rank has missed a call, the ranks' counts differ.
        self._calls = 0
        self._stores: tuple[Any, ...] = ()  # its own connection, and what keeps the server up

    @contextmanager
    def meeting(self, call: str) -> Iterator["Meeting"]:
        """An exception on one rank ends it on all. So it must end in `decide`, to end alike."""
        if self.lost:
            raise Error(self.lost.diagnostics, self.lost.culprit)
        if self.world == 1:
            yield Meeting(self, call)
            return
        if not self._stores and not dist.is_initialized():
            raise bad_input(
                f"{call} needs the other ranks, but torch.distributed is no longer running",
                "call it before destroy_process_group",
            )
        self._calls += 1
        store = self._stores[0] if self._stores else dist.distributed_c10d._get_default_store()
        meeting = Meeting(self, call, dist.PrefixStore(f"ppc/{self.name}", store), self._calls)
        try:
            yield meeting
        except BaseException as error:
            meeting.report(error)
            raise
        finally:
            meeting.leave()


class Meeting:
    """One call that all ranks make."""

    def __init__(self, team: Team, call: str, store: Any = None, number: int = 0) -> None:
        self.rank = team.rank
        self.world = team.world
        self._team = team
        self._call = call
        self._board = store  # for all of the team's calls
        self._store: Any = None if store is None else dist.PrefixStore(str(number), store)
        self._round = 0
        # Finding the culprit comes out of the timeout, so that the error arrives within it.
        self._grace = min(2.0, team.timeout / 8)
        self._patience = team.timeout - 2 * self._grace
        self._last_pulse = time.monotonic()
        self._has_store = store is not None
        self._is_judging = False

    def decide(self, value: Any = None, judge: Callable[[list[Any]], list[Any]] = list) -> Any:
        """On rank 0, `judge` turns all ranks' values into an answer for each."""
        if self.world == 1:
            return judge([value])[0]
        self._round += 1
        if self.rank != 0:
            self._put(f"from/{self.rank}", (self._call, value))
            return self._take(f"to/{self.rank}")
        values = [value]
        for rank in range(1, self.world):
            call, theirs = self._take(f"from/{rank}")
            if call != self._call:
                self._team.lost = _failure(
                    f"rank {rank} is in {call}, but rank 0 is in {self._call}",
                    "make the same calls on every rank, in the same order",
                    rank,
                )
                raise self._team.lost
            values.append(theirs)
        self._is_judging = True
        answers = judge(values)
        self._is_judging = False
        for rank in range(1, self.world):
            self._put(f"to/{rank}", answers[rank])
        return answers[0]

    def exchange(
        self, outgoing: Mapping[int, Mapping[Any, Any]], sources: Iterable[int]
    ) -> Iterator[tuple[Any, Any]]:
        """Sends a mapping to each of some ranks, and yields the items that `sources` send here."""
        self._round += 1
        pairs = [(self.rank, each) for each in outgoing] + [(each, self.rank) for each in sources]
        for source, target in sorted(pairs):  # With one order for all, none wait in a circle.
            if source == self.rank:
                self._send(target, outgoing[target])
            else:
                yield from self._receive(source)

    def progress(self) -> None:
        """Tells the ranks that wait that this one is at work."""
        if self._has_store and time.monotonic() - self._last_pulse > self._grace / 4:
            self._ask(lambda: self._board.add("pulse", 1))
            self._last_pulse = time.monotonic()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Counts as progress throughout, so it is only for what has a deadline of its own."""
        has_ended = threading.Event()

        def pulse() -> None:
            with suppress(Error):  # The next call to the store raises it again.
                while not has_ended.wait(self._grace / 2):
                    self.progress()

        thread = threading.Thread(target=pulse, daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def side_team(self) -> Team:
        """The same ranks, for another thread. It outlasts destroy_process_group."""
        team = self._team
        side = Team(
            f"{team.name}/side{team._calls}", self.rank, self.world, team.store_host, team.timeout
        )
        if self.world > 1:
            store = served = dist.distributed_c10d._get_default_store()
            while isinstance(served, dist.PrefixStore):
                served = served.underlying_store
            # A connection serves one thread at a time, and the trainer may wait on its own.
            own = self._ask(store.clone) if isinstance(served, dist.TCPStore) else store
            side._stores = (own, store)
        return side

    def report(self, error: BaseException) -> None:
        if not isinstance(error, Error):
            reason = f"rank {self.rank} failed in {self._call}: {type(error).__name__}: {error}"
            error = _failure(reason, "look at that rank's output", self.rank)
        elif error.culprit is None and not (self._is_judging or self._team.lost):
            error = Error(error.diagnostics, self.rank)
        if self._has_store:
            with suppress(Error):
                self._publish(error, self._grace)

    def leave(self) -> None:
        """The store's host may exit next, so it lets the others read their answers first."""
        if not self._has_store or self._team.store_host is None:
            return
        end = time.monotonic() + self._grace / (2 if self._team.lost else 1)
        with suppress(Error):
            left = self._ask(lambda: self._store.add("left", 1))
            if self.rank == self._team.store_host:
                while left < self.world and time.monotonic() < end:
                    time.sleep(0.002)
                    left = self._ask(lambda: self._store.add("left", 0))
                self._ask(lambda: self._store.delete_key("left"))

    def _publish(self, error: Error, seconds: float | None = None) -> Error:
        """The first failure stands, so that those which follow from it do not hide it."""
        record = dumps((error.diagnostics, error.culprit, self._team.lost is not None))
        self._ask(lambda: self._store.set(f"failure/{self.rank}", record), seconds)
        self._ask(lambda: self._store.compare_set("failed", "", str(self.rank)), seconds)
        self._ask(lambda: self._store.set("alarm", "yes"), seconds)
        return self._read_failure()

    def _read_failure(self) -> Error:
        record = self._ask(lambda: self._store.get(f"failure/{int(self._store.get('failed'))}"))
        diagnostics, culprit, is_lost = loads(record)
        error = Error(diagnostics, culprit)
        if is_lost:
            self._team.lost = error
        return error

    def _put(self, topic: str, value: Any) -> None:
        key, data = f"{self._round}/{topic}", dumps(value)
        parts = [data[at : at + _VALUE_BYTES] for at in range(0, len(data), _VALUE_BYTES)]

        def put() -> None:
            for index, part in enumerate(parts):
                self._store.set(f"{key}/{index}", part)
            self._store.set(key, str(len(parts)))
            self._board.add("pulse", 1)

        self._ask(put)

    def _take(self, topic: str) -> Any:
        key = f"{self._round}/{topic}"
        self._await(key)

        def take() -> bytes:
            keys = [f"{key}/{index}" for index in range(int(self._store.get(key)))]
            data = b"".join(map(self._store.get, keys))
            for each in (key, *keys):
                self._store.delete_key(each)
            return data

        return loads(self._ask(take))

    def _await(self, key: str) -> None:
        store, pause = self._store, 0.0005
        pulse, end = None, time.monotonic() + self._patience
        while True:
            # The alarm is read first: what came before it still counts.
            alarm, arrived, latest = self._ask(
                lambda: (store.check(["alarm"]), store.check([key]), self._board.add("pulse", 0)),
                max(end - time.monotonic(), 0) + self._grace,
            )
            if arrived:
                return
            if latest != pulse:
                pulse, end = latest, time.monotonic() + self._patience
            if alarm or time.monotonic() > end:
                raise self._investigate()
            time.sleep(pause)
            pause = min(1.25 * pause, self._grace / 8)

    def _investigate(self) -> Error:
        """Each rank that waits says so. The one that does not is what they wait for."""
        store = self._store
        self._ask(lambda: (store.set(f"waits/{self.rank}", "yes"), store.set("alarm", "yes")))
        end = time.monotonic() + self._grace
        while not self._ask(lambda: store.check(["failed"])):
            if time.monotonic() > end:
                self._team.lost = self._blame()
                return self._publish(self._team.lost)
            time.sleep(self._grace / 16)
        return self._read_failure()

    def _blame(self) -> Error:
        silent = (each for each in range(self.world) if not self._store.check([f"waits/{each}"]))
        culprit = self._ask(lambda: next(silent, None))
        who = "every rank waits for another" if culprit is None else f"rank {culprit} is missing"
        return _failure(
            f"{self._call} ran into its timeout of {self._team.timeout:g} s: {who}",
            f"every rank must call {self._call}, so keep it out of `if rank == 0`; if the job is "
            "only slow, raise the timeout",
            culprit,
        )

    def _send(self, target: int, items: Mapping[Any, Any]) -> None:
        large = {k: v for k, v in items.items() if is_dense(v) and v.nbytes > _SMALL_BYTES}
        # A view would take all of its base along.
        small = {
            key: each.detach().clone() if is_dense(each) else each
            for key, each in items.items()
            if key not in large
        }
        types = {key: (each.shape, each.dtype) for key, each in large.items()}
        self._put(f"{self.rank}-{target}", (small, types))
        if large:
            self._take(f"{self.rank}-{target}/ready")
            link = self._connect(self.rank, target)
            for tensor in large.values():
                self._transfer(link.send, as_bytes(tensor), target, 1)

    def _receive(self, source: int) -> Iterator[tuple[Any, Any]]:
        small, types = self._take(f"{source}-{self.rank}")
        yield from small.items()
        if types:
            self._put(f"{source}-{self.rank}/ready", None)
            link = self._connect(source, self.rank)
            for key, (shape, dtype) in types.items():
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                self._transfer(link.recv, as_bytes(tensor), source, 0)
                yield key, tensor

    def _connect(self, source: int, target: int) -> Any:
        store = dist.PrefixStore(f"{self._round}/{source}-{target}/link", self._store)
        is_target = self.rank == target
        # It gives up before the ranks that wait do, which could not tell its two ends apart.
        limit = timedelta(seconds=self._patience - self._grace)
        return self._with_peer(
            lambda: dist.ProcessGroupGloo(store, int(is_target), 2, limit),
            source if is_target else target,
        )

    def _transfer(self, start: Any, data: torch.Tensor, peer: int, end: int) -> None:
        def move(part: torch.Tensor) -> None:
            start([part], end, 0).wait()

        for part in data.split(_MESSAGE_BYTES):
            self._with_peer(functools.partial(move, part), peer)
            self.progress()

    def _with_peer(self, action: Callable[[], T], peer: int) -> T:
        try:
            return _within(self._patience, action)
        except (RuntimeError, TimeoutError) as error:
            message = f"rank {peer} stopped answering in {self._call}"
            self._team.lost = _failure(message, "look at that rank's output", peer)
            raise self._publish(self._team.lost) from error

    def _ask(self, request: Callable[[], T], seconds: float | None = None) -> T:
        try:
            return _within(seconds or self._patience, request)
        except (RuntimeError, TimeoutError) as error:
            host = self._team.store_host
            who = "the launcher's store" if host is None else f"rank {host}, which hosts the store,"
            self._has_store = False
            self._team.lost = _failure(
                f"{who} does not answer in {self._call}: it is gone, frozen or out of reach",
                f"every rank must call {self._call}; look at the other ranks' output",
                host,
            )
            raise self._team.lost from error


def _within(seconds: float, action: Callable[[], T]) -> T:
    """On a thread of its own, which is left behind if it hangs, and so that Ctrl-C works."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python before 3.12.3 starts none once the main thread has ended.
        return action()
    end = time.monotonic() + seconds
    while thread.is_alive() and time.monotonic() < end:
        thread.join(0.05)
    return outcome.result(timeout=0)
