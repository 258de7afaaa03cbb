"""Gives each replica its share of a dataset, and all ranks of a replica the same batches."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from ppc._base.errors import bad_input
from ppc._model.plan import Plan
from ppc._train.streams import seeded

if TYPE_CHECKING:
    from ppc import _native

# DataLoader's other keywords pass through.
_REFUSED = {
    "sampler": "use your own DataLoader, whose sampler is seeded by pipe.data_rank alone",
    "batch_sampler": "use your own DataLoader, whose sampler is seeded by pipe.data_rank alone",
    "generator": "pass seed=",
    "drop_last": 'a short last batch is weighed right; last_batch="drop" drops a short microbatch',
    "in_order": "leave it out, since all ranks must get the batches in one order",
}


@dataclass(frozen=True)
class _Feed:
    """What the plan was proved for, in training or in evaluation."""

    training: bool
    replicas: int
    micro: int
    samples: int  # 0 where it was not given
    exact_shares: bool
    drops: bool
    pads: bool

    def shares(self, samples: int, exact: bool) -> list[int]:
        if exact:
            return [len(range(each, samples, self.replicas)) for each in range(self.replicas)]
        return [-(-samples // self.replicas)] * self.replicas

    def takes(self, *rows: int) -> bool:
        """Whether each of these numbers of rows ends in a microbatch that may run."""
        if self.pads or self.drops or not self.samples:
            return True
        proved = {0, *(each % self.micro for each in self.shares(self.samples, self.exact_shares))}
        return all(each % self.micro in proved for each in rows)

    def shares_exactly(self, samples: int) -> bool:
        """Samples are repeated only in training, and only where the plan leaves no other way."""
        if self.takes(*self.shares(samples, exact=True)):
            return True
        if self.training and samples == self.samples:
            return False
        setting = "samples" if self.training else "eval_samples"
        raise bad_input(
            f"{samples} samples leave a last microbatch that the plan was not proved for",
            f'pass ppc.compile {setting}={samples} and sharding="exact", or leave out {setting}',
        )


@dataclass(frozen=True)
class _Request:
    indices: list[int]
    seed: int


class _Requests:
    """The sampler. A DataLoader keeps one for good, so each pass puts its requests in it."""

    def __init__(self) -> None:
        self.of_pass: Callable[[], Iterator[_Request]] = lambda: iter(())

    def __iter__(self) -> Iterator[_Request]:
        return self.of_pass()


class _Batches(Dataset[Any]):
    """Makes a whole batch under one seed, in whichever process is asked."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self._collate = collate

    def __getitem__(self, request: _Request) -> Any:
        indices = request.indices or [0]  # A batch of no rows still has the form of one.
        with seeded(request.seed):
            fetch = getattr(self.dataset, "__getitems__", None)
            batch = self._collate(fetch(indices) if fetch else [self.dataset[i] for i in indices])
        return batch if request.indices else _without_rows(batch)


def _without_rows(batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch[:0] if batch.dim() else batch
    if isinstance(batch, Mapping) and _pytree.tree_is_leaf(batch):  # such as a BatchEncoding
        return {name: _without_rows(each) for name, each in batch.items()}
    return batch if _pytree.tree_is_leaf(batch) else _pytree.tree_map(_without_rows, batch)


def _unchanged(batch: Any) -> Any:
    return batch


def _derive_seed(*path: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(path).encode(), digest_size=8).digest())


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise bad_input(f"{name} is {value!r}", f"give a whole number from {least}")
    return operator.index(value)


class Loader:
    """This replica's batches. `Pipeline.loader` makes one, and describes its arguments.

    Each pass over it is a new epoch. All replicas get the same number of batches, so the last of
    some may have no rows.
    """

    def __init__(
        self,
        plan: Plan,
        executor: _native.Executor,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        training: bool = True,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        _check_arguments(dataset, options)
        micro = plan.micro if training else plan.eval_micro
        job = plan._proof.job
        feed = job.train if training or job.eval is None else job.eval
        self._feed = _Feed(
            training, plan.data, micro, feed.samples, feed.exact_shares, feed.drops, feed.pads
        )
        self._replica = executor.position()[1]
        self._samples = len(dataset)
        self._exact = self._feed.shares_exactly(self._samples)
        self._shuffle = bool(shuffle)
        self._seed = _whole_number("seed", seed, 0)
        self.dataset = dataset
        self.batch_size = micro * plan.accumulation
        if batch_size is not None:
            self.batch_size = _whole_number("batch_size", batch_size, 1)
        self._check_sizes()
        self._epoch = 0
        self._done = 0  # samples of this epoch, over all replicas
        self._pass: object | None = None  # the one that is under way
        self._requests = _Requests()
        self._follow: Callable[[Iterator[Any], bool], Iterator[Any]] = lambda batches, _: batches
        self._batches = DataLoader(
            _Batches(dataset, collate_fn or default_collate),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or it would draw from the global one.
            **options,
        )

    def _check_sizes(self) -> None:
        feed = self._feed
        if self.batch_size % feed.micro and (feed.drops or not feed.takes(self.batch_size)):
            raise bad_input(
                f"batch_size is {self.batch_size}, but the plan takes microbatches of {feed.micro}",
                "give a multiple of that, or leave batch_size out",
            )
        if not len(self):
            raise bad_input(
                f"the dataset has {self._samples} samples, which makes no batch",
                f"give at least {(feed.micro - 1) * feed.replicas + 1 if feed.drops else 1}",
            )

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way or comes next, from 0."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Never needed, since each pass is the next epoch. A pass that was resumed stays so."""
        if epoch != self._epoch or self._pass is not None:
            self._epoch, self._done, self._pass = _whole_number("epoch", epoch, 0), 0, None

    def __len__(self) -> int:
        return -(-self._shares(self._samples)[0] // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if self._pass is not None:  # The last one was left before its end.
            self._start_next_epoch()
        self._pass = object()
        epoch, done = self._epoch, self._done
        self._requests.of_pass = lambda: self._plan_pass(epoch, done)
        return self._follow(self._count(iter(self._batches), self._pass), self._feed.training)

    def state_dict(self) -> dict[str, Any]:
        """It is the same on all ranks, and fits a job with other sizes too."""
        return {
            "samples": self._samples,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "epoch": self._epoch,
            "done": self._done,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on after the last batch that had been handed out."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or state.keys() != own.keys():
            raise bad_input("that is not the state of a loader", "pass what state_dict returned")
        for name in ("samples", "shuffle"):
            if state[name] != own[name]:
                raise bad_input(
                    f"the state was saved with {name}={state[name]}, but here it is {own[name]}",
                    "make the loader as it was, or start a new epoch without loading the state",
                )
        self._seed, self._epoch, self._done = (
            _whole_number(name, state[name], 0) for name in ("seed", "epoch", "done")
        )
        self._pass = None

    def _shares(self, samples: int) -> list[int]:
        shares = self._feed.shares(samples, self._exact)
        return [each - each % self._feed.micro for each in shares] if self._feed.drops else shares

    def _plan_pass(self, epoch: int, done: int) -> Iterator[_Request]:
        """A step's batches together are the next samples of one order, however many replicas."""
        if self._shuffle:
            generator = torch.Generator().manual_seed(_derive_seed(self._seed, epoch))
            order = torch.randperm(self._samples, generator=generator, device="cpu")
        else:
            order = torch.arange(self._samples, device="cpu")
        shares = self._shares(max(0, self._samples - done))
        for row in range(0, shares[0], self.batch_size):
            rows = range(row, min(row + self.batch_size, shares[self._replica]))
            places = [(done + each * len(shares) + self._replica) % len(order) for each in rows]
            seed = _derive_seed(self._seed, epoch, done + row * len(shares), self._replica)
            yield _Request(order[places].tolist(), seed)

    def _count(self, batches: Iterator[Any], own: object) -> Iterator[Any]:
        """Here, since workers fetch ahead of what has been handed out."""
        for batch in batches:
            if self._pass is own:
                self._done += self.batch_size * self._feed.replicas
            yield batch
        if self._pass is own:
            self._start_next_epoch()

    def _start_next_epoch(self) -> None:
        self._epoch, self._done, self._pass = self._epoch + 1, 0, None


class Positions:
    """How far a pipeline has come through each training set, whichever loader took it there."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Any, ...], Loader] = {}
        self._loaded: dict[tuple[Any, ...], Mapping[str, Any]] = {}  # with no loader yet

    def add(self, loader: Loader) -> None:
        """One that is made anew for each epoch must not repeat the first epoch's order."""
        if not loader._feed.training:
            return
        key = _order_of(loader.state_dict())
        if earlier := self._latest.get(key):
            loader.load_state_dict(earlier.state_dict())
            loader._pass = earlier._pass
        elif key in self._loaded:
            loader.load_state_dict(self._loaded.pop(key))
        self._latest[key] = loader

    def states(self) -> list[Mapping[str, Any]]:
        return [*self._loaded.values(), *(each.state_dict() for each in self._latest.values())]

    def load(self, states: Iterable[Mapping[str, Any]]) -> None:
        for state in states:
            if loader := self._latest.get(_order_of(state)):
                loader.load_state_dict(state)
            else:
                self._loaded[_order_of(state)] = state


def _order_of(state: Mapping[str, Any]) -> tuple[Any, ...]:
    return state["samples"], state["shuffle"], state["seed"]


def _check_arguments(dataset: Any, options: dict[str, Any]) -> None:
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, each) for each in ("__len__", "__getitem__")
    ):
        raise bad_input(
            f"a {type(dataset).__name__} cannot be shared out, since it has no samples by index",
            "pass a dataset with __len__ and __getitem__; for a stream, use your own DataLoader, "
            "and shard and seed it by pipe.data_rank alone",
        )
    for name in (each for each in options if each in _REFUSED):
        raise bad_input(f"the loader decides `{name}` itself", _REFUSED[name])
